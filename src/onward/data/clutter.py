"""What lies beside the data in a folder: documentation, metadata, and the folders of runs, models and tools."""

import os
import re
from pathlib import Path

from onward.data.readers import is_plain_text, stem_of
from onward.report.parse.formats.run_folder import is_run_folder

_TOOL_FOLDER = re.compile(r"__MACOSX|__pycache__|node_modules|site-packages|wandb|mlruns|.*\.(egg|dist)-info|LICENSES")
_TOOL_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "adapter_config.json", "trainer_state.json")
_WEIGHTS = re.compile(r".*\.(safetensors|gguf)|pytorch_model.*\.bin")
_CACHE_ENTRY = {"manifest.json", "tokens.bin", "ends.bin"}

# Stems of text files about the data. A word that could also be a document's title counts only in capitals.
_LANGUAGE = r"([-_. ][a-z]{2}([-_][a-z]{2,4})?)?"
_DOCUMENTATION = re.compile(
    r"(?i:(.*[-_. \d])?(read[-_. ]?me|lisez[-_ ]?moi|lies[-_ ]?mich|l[eé]eme|leia[-_ ]?me|leggimi|leesmij)([-_. (].*)?"
    r"|自述文件|说明|說明|읽어보기|прочти[-_ ]?меня"
    r"|(un|(mit|apache|bsd|data|dataset|code|model)[-_. ])?licen[cs]es?"
    r"([-_. ](mit|apache|bsd|l?gpl|cc|odc|data|code|model|third|agreement).*)?"
    rf"{_LANGUAGE}|(lizenz|licencia|licenza|copying|change[-_ ]?log|release[-_ ]?notes|contributing){_LANGUAGE}"
    r"|code[-_ ]of[-_ ]conduct|terms[-_ ]of[-_ ](use|service)|third[-_ ]?party[-_ ]?notices"
    r"|(data|dataset|model)[-_ ]?(card|sheet))"
    r"|(LICEN[CS]E|COPYING|NOTICE|CHANGELOG)([-_.].*)?"
    r"|AUTHORS|CONTRIBUTORS|CREDITS|COPYRIGHT|CITATION|CHANGES|HISTORY|SECURITY|INSTALL|TODO|MANIFEST|VERSION"
)
_TEXT_FOR_PROGRAMS = re.compile(
    r"((dev[-_]|test[-_])?requirements([-_.](dev|tests?|docs|train|gpu|cpu|lock))?|constraints"
    r"|(md5|sha\d+|check)sums?|vocab|merges|robots|cmakelists)\.txt",
    re.IGNORECASE,
)
# These too, where the data itself is in rows.
_DOCUMENTATION_OF_ROWS = re.compile(
    r"notes?|about|info|description|citation|notice|authors|changes|labels|classes", re.I
)
_METADATA = re.compile(
    r"(readme|licen[cs]e|dataset[-_](infos?|dict|metadata|card)|state|meta|metadata|manifest|datapackage|croissant"
    r"|schema|stats|statistics|features|label2id|id2label|label_map|package|package-lock|vocab|added_tokens"
    r"|special_tokens_map|tokenizer|chat_template|config|(tokenizer|generation|adapter|preprocessor|processor)_config"
    r"|trainer_state|run|.*\.(safetensors|bin)\.index)\.json|training_log\.csv|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)
_CARD_KEYS = re.compile(rb"^(dataset_info|task_categories|size_categories|pretty_name|configs):", re.MULTILINE)


def belongs_to_a_program(folder: Path, names: set[str]) -> bool:
    """A run, a model, a cache or an environment."""
    if _TOOL_FOLDER.fullmatch(folder.name):
        return True
    is_model = "config.json" in names and any(map(_WEIGHTS.fullmatch, names))
    return is_model or names >= _CACHE_ENTRY or not names.isdisjoint(_TOOL_MARKERS) or is_run_folder(folder)


def is_about_the_data(path: Path) -> bool:
    if path.name.startswith("~$"):  # the lock of a file that Excel has open
        return True
    if not is_plain_text(path):
        return bool(_METADATA.fullmatch(path.name))
    if is_documentation(stem_of(path)) or _TEXT_FOR_PROGRAMS.fullmatch(path.name):
        return True
    if path.suffix.lower() != ".md" or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.read(2**14)
    return start.startswith(b"---") and bool(_CARD_KEYS.search(start.split(b"\n---")[0]))  # a dataset's card


def is_documentation(stem: str) -> bool:
    return bool(_DOCUMENTATION.fullmatch(stem))


def is_note_on_rows(path: Path) -> bool:
    return is_plain_text(path) and bool(_DOCUMENTATION_OF_ROWS.fullmatch(stem_of(path)))
