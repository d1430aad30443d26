"""The prompts from which a model generates its own calibration text. Variety matters more than sense."""

PROSE = (
    "The river rises in the eastern highlands and",
    "Margaret Ellison (born 4 March 1931) is a",
    "= History =\n\nIn 1874 , the town",
    "The second album was released in October 1998, and",
    "LONDON (Reuters) -",
    '"You should not have come back," she said.',
    "Abstract. We study the",
    "The siege began on 12 June, when",
    "In the final match of the season,",
    "The species is found in",
    "honestly i didnt expect much but",
    "Patients who received the higher dose",
    "Ingredients:\n- 2 cups",
    "Revenue for the third quarter",
    "The episode was written by",
    "It was the custom in those days, among persons of",
    "The cathedral was rebuilt after",
    "Voters in the province will decide next week whether",
    "A star of this mass ends its life",
    "The game received mixed reviews from critics, who",
    "The storm weakened as it moved",
    "What philosophers call free will",
)

FORMAL = (
    "TERMS AND CONDITIONS\n\n1. Definitions.",
    "The court held that the defendant",
    "Section 12. (a) No person shall",
    "  7.2 Neither party shall be liable for\n  any",
    "Theorem 3. Let $f$ be",
    "Problem: A train leaves at 9:40 and",
    "| Year | Population | Change |\n|---|---|---|\n|",
    "NAME\n       sync - ",
    "Article 4\n\nEach Contracting State shall",
    "The Tenant may not assign or sublet the Premises unless",
    "What is claimed is:\n\n1. An apparatus",
    "3.1.  Message Format\n\n   A client that receives such a request MUST\n  ",
    "This policy explains how we collect, use and share",
    "  The Insurer is not obliged to pay under this clause where the\nloss",
)

CODE = (
    "import os\nimport sys\n\n\nclass",
    '    def _parse(self, line):\n        """',
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "export async function",
    "import numpy as np\n\n\ndef",
    "package main\n\nimport (",
    "        except KeyError:\n            raise",
    "public final class",
    "#!/bin/bash\nset -e\n",
    "SELECT c.name,",
    '{\n  "id": 4',
    '<!DOCTYPE html>\n<html lang="en">',
    "use std::collections::HashMap;\n\n",
    "## Installation\n\n```",
    "template <typename T>\nclass",
    "def test_rejects_empty_input(tmp_path):\n",
    "        # The caller holds the lock, so",
    "version: 2\njobs:\n",
)

LANGUAGES = (
    "Die Stadt liegt am Ufer des",
    "Le gouvernement a annoncé mardi que",
    "La historia de la región comienza",
    "В начале прошлого века",
    "这座城市的历史可以追溯到",
    "今日は朝から雨が降っていたので、",
    "Os pesquisadores descobriram que",
    "تقع المدينة في",
    "Il romanzo racconta la storia di",
    "W ostatnich latach",
    "서울에서 열린 회의에서",
    "भारत के इतिहास में",
)

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Help me write a polite email that asks my landlord to fix the heating.",
    "A shop sells pens at 3 for $2. What do 27 cost? Think step by step.",
    "I can't sleep lately and I feel awful. Any advice?",
    "Compare the causes of the two world wars.",
    "Tell me a short story about a lighthouse.",
    "¿Qué debería visitar en un viaje de tres días a Lisboa?",
    "Summarize the plot of Hamlet in five sentences.",
    "My program crashes with a segmentation fault. How do I find the cause?",
    "What should I check before I sign an employment contract?",
    "Plan three vegetarian dinners for a family of four.",
    "Explain compound interest to a ten-year-old.",
    "Translate into French: The meeting has been moved to Thursday.",
)
"""Asked through the chat template, where the model has one."""

OPENINGS = (PROSE, FORMAL, CODE, LANGUAGES)
