"""SentencePiece with ChatGLM2's five special tokens after its pieces, two of which begin a text."""

from pathlib import Path
from types import SimpleNamespace

import sentencepiece
from transformers import PreTrainedTokenizer


class ChatGLMTokenizer(PreTrainedTokenizer):
    def __init__(self, **settings):
        model = str(Path(settings["name_or_path"], "pieces.model"))
        self.pieces = sentencepiece.SentencePieceProcessor(model)
        self.tokenizer = SimpleNamespace(sp_model=self.pieces, special_tokens={})
        super().__init__(**{**settings, "eos_token": "</s>"})

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return {self.pieces.id_to_piece(index): index for index in range(len(self.pieces))}

    def _tokenize(self, text):
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.pieces.id_to_piece(index) if index < len(self.pieces) else ""

    def _decode(self, token_ids, **_):
        return self.pieces.decode([token for token in token_ids if token < len(self.pieces)])

    def build_inputs_with_special_tokens(self, ids, pair=None):
        return [len(self.pieces) + 1, len(self.pieces) + 3, *ids]
