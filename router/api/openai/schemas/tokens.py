"""The body of /tokenize."""

from typing import ClassVar

from hotstage.router.api.openai.schemas.chat import ChatPrompt, Messages
from hotstage.router.processing.inputs import TokenizationRequest


class TokenizeBody(ChatPrompt):
    unsupported: ClassVar = {
        "add_generation_prompt": (True,),
        "chat_template": (),
        "continue_final_message": (False,),
    }

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages = []

    def request(self) -> TokenizationRequest:
        return TokenizationRequest(
            model=self.model,
            text=self.prompt,
            chat=self.chat(),
            add_special_tokens=self.add_special_tokens,
        )
