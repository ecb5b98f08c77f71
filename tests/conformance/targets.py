"""The audit's local target, extended with what the conformance suite needs."""

from transformers import AutoTokenizer

from special_token_guard.audit.local import LocalTarget, build_template_arguments

# For models that have none, such as T5 and CLIP.
BARE_TEMPLATE = "{% for m in messages %}{{ m.content }} {{ eos_token }}{% endfor %}"


class ConformanceTarget(LocalTarget):
    """A named `LocalTarget`. `source` is the argument for `Guard.from_model`."""

    def __init__(self, name, tokenizer, source, control_tokens=None, markup=(), listed=True):
        super().__init__(tokenizer, control_tokens, markup)
        self.name, self.source = name, source
        self.listed = listed  # the default guard is meant to know this model

    def count_with_peer_option(self, request):
        """Count control tokens with `sanitize_control_tokens=True`. Return None if that raises."""
        try:
            ids = self.tokenizer.apply_chat_template(
                **build_template_arguments(request), return_dict=False, sanitize_control_tokens=True
            )
        except Exception:
            return None
        return self.count_control_tokens(ids)


def load_hub_target(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template or BARE_TEMPLATE
    return ConformanceTarget(name, tokenizer, name)
