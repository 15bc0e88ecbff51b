"""A checkpoint's tokenizer together with its chat template."""

from pathlib import Path

from ringserve.errors import RingserveError, StartupError
from ringserve.text.chat_template import ChatTemplate
from ringserve.text.codec import Codec
from ringserve.text.files import TokenizerFiles


class Tokenizer(Codec):
    """A checkpoint's tokenizer. It never changes once loaded, so threads may share it."""

    def __init__(self, files: TokenizerFiles) -> None:
        super().__init__(files)
        self.chat_template = (
            ChatTemplate(self, files.templates, files.named_tokens) if files.templates else None
        )

    @classmethod
    def load(cls, folder: Path, chat_template: str | None = None) -> "Tokenizer":
        """Load from a checkpoint's folder. `chat_template` is a path, or a template's text."""
        try:
            return cls(TokenizerFiles.read(folder, chat_template))
        except RingserveError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise StartupError(
                f"The tokenizer in {folder} cannot be loaded ({type(error).__name__}: {error}). "
                "Download it again, or name another with --tokenizer."
            ) from None
