"""Constants of SmolLM2-135M-Instruct, the model that the test servers run."""

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
IM_START, IM_END = 1, 2
# The template's system turn, the user's turn, and the generation prompt.
TEMPLATE_IDS = [IM_START, IM_END, IM_START, IM_END, IM_START]
# Its control tokens, and their spellings in the one-layer test model.
MARKUP = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
    "<gh_stars>": "⟦stop⟧",  # not in the registry, and with unusual syntax
}
CONTROL_IDS = range(17)
