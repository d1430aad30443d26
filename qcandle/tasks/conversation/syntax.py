"""All that is learned from a chat template."""

from qcandle.tasks.conversation.calls import learn_forms
from qcandle.tasks.conversation.layout import learn_layout
from qcandle.tasks.conversation.probes import Prober
from qcandle.tasks.generation.marks import Marks
from qcandle.text.template import ChatTemplate


class Syntax:
    """A model may have a second template for chats `with_tools`."""

    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self.marks = Marks(template.tokenizer)
        prober = Prober(template, self.marks, with_tools)
        self.source, self.accepted, self.layout = prober.source, prober.accepted, learn_layout(prober)
        self.forms, self.teaches_calls = learn_forms(prober, self.layout)
