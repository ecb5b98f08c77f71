"""LlamaIndex: a node postprocessor."""

from typing import Any

from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import BaseNode, MetadataMode, NodeWithScore, QueryBundle
from pydantic import PrivateAttr

from .documents import DocumentCleaner


class GuardPostprocessor(BaseNodePostprocessor):
    """Cleans the text and metadata of retrieved nodes, in copies: the index keeps its own."""

    _cleaner: DocumentCleaner = PrivateAttr()

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._cleaner = DocumentCleaner(**options)

    @classmethod
    def class_name(cls) -> str:
        return "GuardPostprocessor"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        return [
            NodeWithScore(node=self._clean_node(scored.node), score=scored.score)
            for scored in nodes
        ]

    def _clean_node(self, node: BaseNode) -> BaseNode:
        original = node.get_content(MetadataMode.NONE)
        text, metadata = self._cleaner.clean_document(original, node.metadata)
        if text != original or metadata is not node.metadata:
            node = _copy_with_content(node, text, metadata)
        # The node's own templates join text and metadata, and a token can form where they meet.
        rendered = node.get_content(MetadataMode.LLM)
        if rendered != text and (cleaned := self._cleaner.clean_joined_text(rendered)) != rendered:
            node = _copy_with_content(node, cleaned, metadata)
            node.excluded_llm_metadata_keys = list(metadata)
        return node


def _copy_with_content(node: BaseNode, text: str, metadata: dict[str, Any]) -> BaseNode:
    # A key that is hidden from the model stays hidden under its cleaned name.
    renamed = dict(zip(node.metadata, metadata, strict=True))
    hidden = {
        field: [renamed.get(key, key) for key in getattr(node, field)]
        for field in ("excluded_llm_metadata_keys", "excluded_embed_metadata_keys")
    }
    copy = node.model_copy(update={"metadata": metadata, **hidden})
    if text != node.get_content(MetadataMode.NONE):
        copy.set_content(text)
    return copy
