#!/usr/bin/env python3
"""Check that C, C++ and CUDA sources reach torch only through a facade header.

Exit status: 0 clean, 1 violations, 2 misuse.
"""

# Other projects copy this file alone: keep it to the standard library of Python 3.9.
from __future__ import annotations

import argparse
import bisect
import fnmatch
import io
import itertools
import json
import mmap
import os
import posixpath
import re
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

DEFAULT_FACADE = "csrc/torch_backend.h"
SOURCE_NAME = re.compile(
    r"\.(c|cc|cp|cpp|cxx|c\+\+|cppm|ixx|h|hh|hp|hpp|hxx|h\+\+|cu|cuh|inc|inl|ipp|tcc|tpp|txx|hip|mm)(\.in)?$",
    re.IGNORECASE,
)
NAMESPACES = frozenset({"at", "c10", "c10d", "caffe2", "torch"})

# AT_ is shared with POSIX (AT_FDCWD), ELF (AT_PAGESZ) and English (AT_END), so torch's
# families are listed. The other prefixes are torch's alone, apart from include guards.
TORCH_MACRO = re.compile(
    r"""(?!\w+_(?:H|HH|HPP|HXX|CUH|INCLUDED)_*$)
    (?: _?(?:(?:STABLE_|STD_|AOTI_|MAKE_)?TORCH|C10D?|THO|CAFFE2|AOTI_RUNTIME)_\w+
      | ATEN_(?:FN2?|OP2?|CUB_\w+) | CAFFE_(?:ENFORCE|THROW|(?:DECLARE_|DEFINE_)?KNOWN_TYPE)\w*
      | RECORD_(?:FUNCTION|USER_SCOPE|TORCHSCRIPT_FUNCTION|PARAM_COMMS|KERNEL_FUNCTION_DTYPE)\w*
      | (?:CUDA|SYCL)_KERNEL_ASSERT\w* | STD_CUDA_(?:KERNEL_LAUNCH_)?CHECK
      | (?:(?:END_)?HANDLE|CATCH)_TH_ERRORS\w*
      | AT_(?:DISPATCH|FORALL|PRIVATE|PARALLEL|CUDA|CUDNN|BLAS|MKL|BUILD_WITH|USE|QINT|INSTANTIATE)_\w+
      | AT_(?=\w+$)\w+_(?:ENABLED|TYPES|TYPES_\w+)
      | AT_(?:ASSERTM?|CHECK|ERROR|INDEX_ERROR|WARN|EXPAND|WRAP|DISALLOW_COPY_AND_ASSIGN)
    )""",
    re.VERBOSE,
)
# What torch declares outside its namespaces: its Python objects, the old TH and THC
# libraries, and compiled models. THP also means transparent huge pages (THP_SIZE, THPMode).
TORCH_GLOBAL = re.compile(
    r"""TH[CX]?P[A-Z]{1,2}[a-z][A-Za-z]*_\w+ | THP_(?:Py[A-Z]\w+|(?:en|de)code\w*Buffer|nativeByteOrder)
    | (?:get)?TH[CX]?P(?: Variable | Dtype | Device | Layout | MemoryFormat | QScheme | Generator | Storage
                        | Stream | Event | (?:Cpp)?Function | GradientEdge | (?:F|I|DType)Info | SizeType
                        | (?:Code|Frame)?ObjectPtr | Pointer | ByteOrder )(?:[A-Z]\w*)?
    | TH(?:C|Cuda)?(?:Byte|Char|Short|Int|Long|Half|Float|Double|Bool)?(?:Tensor|Storage)(?:_\w+)?
    | THC(?:State|CachingAllocator|CachingHostAllocator)(?:_\w+)? | THCuda(?:Check|Malloc|Free)
    | THCCeilDiv | THArgCheck
    | AOTInductor[A-Z]\w+ | AOTIModel(?:ContainerRunner|PackageLoader)\w*""",
    re.VERBOSE,
)
# Users name their own things torch_version or torch_dtype, so the torch_ functions of
# torch/csrc/stable/c/shim.h are listed. Extend this when a torch release adds to them.
TORCH_SHIM = re.compile(
    r"""aoti_torch_\w+
    | torch_(?: c10_\w+ | (?:call_dispatcher|library_impl)(?:_v2)? | cuda_stream_synchronize | from_blob
              | dtype_float[48]_e\w+ | delete_(?:list|string) | new_(?:list_reserve_size|string_handle)
              | get_(?:const|mutable)_data_ptr | get_(?:num_threads|thread_idx)
              | get_(?:cuda_stream_from_pool|current_cuda_blas_handle(?:_v2)?)
              | list_(?:get_item|set_item|push_back|size) | parallel_for | parse_device_string
              | set_(?:current_cuda_stream|requires_grad) | string_(?:c_str|length)
              | \w+_pyobject | (?:cpublas|symint|tag|transpose_type|get_cpu_capability)_\w+
              | (?:in|de)cref_symint | (?:create|delete)_inference_mode_guard | (?:new|delete)_stable_ivalue
              | new_generator_handle | delete_generator | generator_get_device | exception_get_what\w*
              | has_storage | is_(?:conj|neg|inference|inference_mode_enabled|warn_always_enabled)
              | library_(?:def_with_tags|set_python_module) | mps_set_arg_bytes | stream_native_handle )
    | (?: Aten(?:Tensor|Generator|RecordFunction) | AOTI(?:ProxyExecutor|Metal\w+) | C10IValue | IValueMap
        | StableList | TorchLibrary | (?:CUDA|XPU)(?:Stream)?Guard | DeviceGuard )(?:Handle|Opaque)
    | RAII(?:AtenTensor|AtenRecordFunction|C10IValue)Handle | AOTI(?:Torch|Runtime)Error | StableIValue""",
    re.VERBOSE,
)


class MisuseError(Exception):
    """The check could not be carried out. Never to be reported as clean."""


class Violation(NamedTuple):
    """The path is `located`. Lines and columns count from 1, in characters; line 0 is the whole file."""

    path: Path
    line: int
    column: int
    message: str


def located(path: Path) -> Path:
    """Absolute, through no link to a folder. Slow in a deep tree, where the sources are so already."""
    return path.parent.resolve() / path.name


# ---- Reading text ----

CONTINUATION = re.compile(r"\\[ \t]*\n")  # Compilers allow blanks after the backslash.
QUOTED = {quote: re.compile(rf"{quote}(?:[^{quote}\\\n]+|\\.)*(?P<closer>{quote})?") for quote in "\"'"}


def read_text(path: Path) -> str:
    """An allowlist may be UTF-16, and a UTF-16 source that was read as UTF-8 would pass as clean."""
    data = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()


class Source:
    """Text with its line continuations removed, and the way back to positions in the file."""

    def __init__(self, physical: str) -> None:
        pieces = CONTINUATION.split(physical)
        self.joins = list(itertools.accumulate(len(piece) for piece in pieces[:-1]))
        self.text = "".join(pieces)
        self.line_starts = sorted([0, *self.joins, *(m.end() for m in re.finditer("\n", self.text))])
        self.unclosed_until = dict.fromkeys(QUOTED, 0)

    def position(self, offset: int) -> tuple[int, int]:
        line = bisect.bisect_right(self.line_starts, offset)
        return line, offset - self.line_starts[line - 1] + 1

    def literal_end(self, start: int) -> int | None:
        """Once a quote finds no partner, no later one on its line can: searching again is quadratic."""
        quote = self.text[start]
        if start >= self.unclosed_until[quote] and (match := QUOTED[quote].match(self.text, start)):
            if match["closer"]:
                return match.end()
            self.unclosed_until[quote] = match.end()
        return None

    def raw_string_end(self, start: int, closer: str) -> int:
        """A continuation is literal inside a raw string, so a closer that spans one is no closer."""
        while (start := self.text.find(closer, start)) >= 0:
            end = start + len(closer)
            if bisect.bisect_right(self.joins, start) == bisect.bisect_left(self.joins, end):
                return end
            start += 1
        return len(self.text)


# ---- Tokens ----

# Order matters: a number swallows its digit separators before they can open a character
# literal. A quote with no partner on its line is punctuation, so it hides nothing.
TOKEN = re.compile(
    r"""[^\S\n]*(?:
      (?P<skip>    //[^\n]* | /\*(?s:.*?)(?:\*/|\Z) | \#[ \t]*(?:error|warning)[ \t][^\n/]*(?:/(?!\*)[^\n/]*)*
                 | \ufeff | \Z )
    | (?P<newline> \n )
    | (?P<raw>     (?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\( )
    | (?P<number>  \d(?:[eEpP][+-]|'\w|[\w.])* )
    | (?P<name>    [\w$]+ )
    | (?P<literal> <(?!//)[\w.+-]*[/\\][\w.+/\\-]*> )
    | (?P<mark>    :: | -> | \S )
    )""",
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


NO_TOKEN = Token("none", "", 0)


def tokenize(source: Source) -> Iterator[Token]:
    """Yield tokens without comments. Only a newline that ends a directive is a token."""
    offset, line_is_empty, in_directive = 0, True, False
    while offset < len(source.text) and (match := TOKEN.match(source.text, offset)):
        kind, offset = str(match.lastgroup), match.end()
        start = match.start(kind)
        if match["mark"] in QUOTED and (end := source.literal_end(start)):
            kind, offset = "literal", end
        token = Token(kind, source.text[start:offset], start)
        if kind == "newline":
            if in_directive:
                yield token
            line_is_empty, in_directive = True, False
        elif kind != "skip":
            if kind == "raw":
                offset = source.raw_string_end(offset, f'){match["delimiter"]}"')
            in_directive = in_directive or (line_is_empty and token.text == "#")
            line_is_empty = False
            yield token


# ---- Headers ----

TORCH_FOLDER = re.compile(r"(?:torch|aten|c10|c10d|caffe2|thc)/", re.IGNORECASE)
# Many projects have a torch/ folder. These paths are torch's under any prefix...
DISTINCTIVE_HEADER = re.compile(
    r"""(?:^|/)(?: (?:ATen|c10|c10d|caffe2|THC)/
              | torch/(?:csrc|headeronly|nativert)/
              | torch/(?:extension|library|script|custom_class|torch|all)\.h$ )""",
    re.VERBOSE,
)
# ...and these, its C++ frontend, only without one.
FRONTEND_HEADER = re.compile(
    r"""(?:\.\./)*torch/(?: arg | autograd | cuda | data | detail | enum | expanding_array | fft | imethod
    | jit | linalg | mps | nested | nn | optim | ordered_dict | python | serialize | sparse | special
    | types | utils | version | xpu )(?:\.h$|/)""",
    re.VERBOSE,
)
COPY_OF_TORCH = re.compile(
    r"(?:^|/)(?:(?:pytorch|libtorch)[^/]*|site-packages|dist-packages|aten/src)(?:/include)?/"
    + TORCH_FOLDER.pattern,
    re.IGNORECASE,
)
INSTALLED_HEADER = re.compile(r"(?:^|(?:^|/)include/)" + TORCH_FOLDER.pattern, re.IGNORECASE)


def looks_like_torch(header: str) -> bool:
    return bool(
        INSTALLED_HEADER.search(header) or DISTINCTIVE_HEADER.search(header) or FRONTEND_HEADER.match(header)
    )


class Headers:
    """Tells torch's headers from the project's own.

    Only a file that the lint reads can be the project's own, so any torch in it is still reported.
    """

    def __init__(self, root: Path, sources: Sequence[Path], facades: Sequence[Path]) -> None:
        self.root = root.as_posix()
        self.facades = [facade.as_posix() for facade in facades]
        self.own = {source.as_posix() for source in sources}

    def is_torch(self, includer: Path, literal: str) -> bool:
        header = posixpath.normpath(literal[1:-1].replace("\\", "/"))
        if any(facade.endswith("/" + header) for facade in self.facades):
            return False  # A facade may itself live in a folder named torch/.
        if COPY_OF_TORCH.search(header):
            return True
        if not looks_like_torch(header):
            return False
        folders = self.search_path(includer.parent.as_posix(), header, quoted=literal[0] == '"')
        return not any(posixpath.normpath(f"{folder}/{header}") in self.own for folder in folders)

    def search_path(self, folder: str, header: str, quoted: bool) -> Iterator[str]:
        """A compiler looks beside the file first. Its -I folders are a guess, which torch's names outrank."""
        if quoted:
            yield folder
        if TORCH_FOLDER.match(header) and (
            not quoted or DISTINCTIVE_HEADER.match(header) or FRONTEND_HEADER.match(header)
        ):
            return
        while len(folder) >= len(self.root):
            yield from (folder, folder + "/include")
            folder = folder.rpartition("/")[0]


# ---- Source rules ----

# Words that can stand before a leading "::" without being a scope themselves.
KEYWORD = re.compile(
    r"""and|bitand|bitor|bool|case|char|class|co_await|co_return|co_yield|compl|const|consteval|constexpr
    |constinit|delete|do|double|elif|else|enum|explicit|export|extern|float|friend|if|inline|int|long|mutable
    |namespace|new|not|not_eq|operator|or|private|protected|public|register|requires|return|short|signed
    |sizeof|static|struct|template|thread_local|throw|typedef|typename|union|unsigned|using|virtual|void
    |volatile|xor|auto|__\w+__""",
    re.VERBOSE,
)
INCLUDE_DIRECTIVES = frozenset({"include", "include_next", "import"})
INCLUDE_TESTS = frozenset({"__has_include", "__has_include_next"})
MACRO_DIRECTIVES = frozenset({"ifdef", "ifndef", "elifdef", "elifndef", "define", "undef", "endif"})
# Over tokens joined by blanks. `#ifndef X`, `#define X`, `#endif` guards nothing: it sets X.
INCLUDE_GUARD = re.compile(
    r"""\#\ (?:ifndef|if\ !\ defined(?:\ \()?)\ (\w+)(?:\ \))?\n (?:\#\ pragma\ once\n)?
    \#\ define\ \1(?:\ 1)?\n (?!\#\ (?:endif|el))""",
    re.VERBOSE,
)
MOST_PARTS = 16  # Of a qualified name, in a message.


def include_guards(tokens: Sequence[Token]) -> set[str]:
    text = " ".join(token.text for token in tokens).replace(" \n", "\n").replace("\n ", "\n")
    return set(INCLUDE_GUARD.findall(text))


class Scanner:
    """Finds torch in one file's tokens, without preprocessing: every #if branch is checked."""

    def __init__(self, source: Source, is_torch_header: Callable[[str], bool]) -> None:
        self.tokens = list(tokenize(source))
        self.is_torch_header = is_torch_header
        self.guards = include_guards(self.tokens)
        self.aliases: set[str] = set()
        self.header_macros: dict[str, str] = {}
        self.depth = 0  # Open braces, from the outermost named namespace inwards.
        self.depth_at_if: list[int] = []

    def token(self, i: int) -> Token:
        return self.tokens[i] if 0 <= i < len(self.tokens) else NO_TOKEN

    def follows(self, i: int, *texts: str) -> bool:
        return all(self.token(i - back).text == text for back, text in enumerate(reversed(texts), 1))

    def scan(self) -> Iterator[tuple[int, str]]:
        """Yield (offset, message) in source order."""
        for i, token in enumerate(self.tokens):
            message = None
            if token.kind == "mark":
                self.track_braces(i)
            elif token.kind == "literal":
                message = self.check_header(i, token.text)
            elif token.kind == "name":
                message = self.check_name(i, token.text)
            if message:
                yield token.start, message

    def track_braces(self, i: int) -> None:
        text = self.tokens[i].text
        if text == "{" and (self.depth or self.opens_named_namespace(i)):
            self.depth += 1
        elif text == "}" and self.depth:
            self.depth -= 1
        elif text == "#":
            self.track_conditional(self.token(i + 1).text)

    def track_conditional(self, directive: str) -> None:
        """Both branches of an #if may open the same brace; it must count once."""
        if directive in ("if", "ifdef", "ifndef"):
            self.depth_at_if.append(self.depth)
        elif directive in ("else", "elif", "elifdef", "elifndef") and self.depth_at_if:
            self.depth = self.depth_at_if[-1]
        elif directive == "endif":
            del self.depth_at_if[-1:]

    def opens_named_namespace(self, brace: int) -> bool:
        i = brace - 1
        while self.follows(i, "::"):
            i -= 2
        return self.follows(i, "namespace")

    def check_name(self, i: int, name: str) -> str | None:
        if name in NAMESPACES or name in self.aliases:
            return self.check_namespace(i, name)
        if name in self.guards and self.names_a_macro(i):
            return None
        if TORCH_MACRO.fullmatch(name):
            return f"torch macro {name}"
        if TORCH_SHIM.fullmatch(name):
            return f"torch C shim symbol {name}"
        if TORCH_GLOBAL.fullmatch(name):
            return f"torch global symbol {name}"
        if name in self.header_macros and self.is_included(i):
            return f"torch include {self.header_macros[name]}"
        return None

    def names_a_macro(self, i: int) -> bool:
        """As opposed to expanding it, which nothing does to an include guard."""
        before = self.token(i - 1).text
        return before in MACRO_DIRECTIVES or before == "defined" or self.follows(i, "defined", "(")

    def is_included(self, i: int) -> bool:
        tested = self.follows(i, "(") and self.token(i - 2).text in INCLUDE_TESTS
        return tested or self.token(i - 1).text in INCLUDE_DIRECTIVES

    def check_header(self, i: int, literal: str) -> str | None:
        if self.follows(i - 1, "#", "define") and self.is_torch_header(literal):
            self.header_macros[self.token(i - 1).text] = literal
        return f"torch include {literal}" if self.is_included(i) and self.is_torch_header(literal) else None

    def check_namespace(self, i: int, name: str) -> str | None:
        head = i - 1 if self.follows(i, "::") else i
        if head != i and self.has_qualifier(head):
            return None
        what = "torch namespace" if name in NAMESPACES else "alias of a torch namespace"
        if self.follows(head, "using", "namespace"):
            return f"{what} pulled in: using namespace {self.spelling(i)}"
        if self.follows(head, "=") and self.follows(head - 2, "namespace"):
            self.aliases.add(self.token(head - 2).text)
            return f"{what} aliased: namespace {self.token(head - 2).text} = {self.spelling(i)}"
        if self.follows(head, "namespace"):
            own = self.depth or self.token(i + 1).text == "="
            return None if own else f"{what} opened: namespace {self.spelling(i)}"
        self.note_macro_alias(head, i)
        return f"{what} used: {self.spelling(i)}" if self.token(i + 1).text == "::" else None

    def note_macro_alias(self, head: int, i: int) -> None:
        """`#define NS at` may mean a method, so it counts only once NS is used as a namespace."""
        if self.follows(head - 1, "#", "define") and self.token(i + 1).kind == "newline":
            self.aliases.add(self.token(head - 1).text)

    def has_qualifier(self, colons: int) -> bool:
        """Tell `mylib::at` from `return ::at`. Where a macro makes it ambiguous, spacing decides."""
        before, scope, after = self.token(colons - 1), self.token(colons), self.token(colons + 1)
        touching = before.end == scope.start
        if before.text == ">":
            return touching
        if before.kind != "name" or KEYWORD.fullmatch(before.text) or self.follows(colons - 1, "#", "define"):
            return False
        return touching or (scope.end != after.start and not before.text.isupper())

    def spelling(self, i: int) -> str:
        parts = [self.tokens[i].text]
        while len(parts) < MOST_PARTS and self.follows(i + 2, "::") and self.token(i + 2).kind == "name":
            i += 2
            parts.append(self.tokens[i].text)
        return "::".join(parts)


def check_source(path: Path, headers: Headers) -> list[Violation]:
    source = Source(read_text(path))
    found = Scanner(source, lambda literal: headers.is_torch(path, literal)).scan()
    return [Violation(path, *source.position(offset), message) for offset, message in found]


# ---- What git ignores ----

# Git sets these for a hook. They would misplace the top of the work tree from any other folder.
HOOK_VARIABLES = frozenset({"GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE"})


def git(folder: Path, *args: str) -> subprocess.CompletedProcess[bytes]:
    environment = {name: value for name, value in os.environ.items() if name not in HOOK_VARIABLES}
    return subprocess.run(["git", *args], cwd=folder, env=environment, capture_output=True, check=False)


def is_repository(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def ask_git(folder: Path) -> set[Path]:
    """A folder that is itself ignored can only be ROOT. It was asked for, so all of it is read."""
    if not is_repository(folder) and git(folder, "check-ignore", "-q", f"../{folder.name}").returncode == 0:
        return set()
    done = git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if done.returncode:
        raise OSError(os.fsdecode(done.stderr).partition("\n")[0])
    return {folder / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}


def ignored_by_git(folder: Path) -> set[Path]:
    """The files and folders under `folder`, short of those in submodules and nested repositories."""
    try:
        return ask_git(folder)
    except OSError as error:
        warning = f"cannot ask git what it ignores in {folder}, so ignored files are checked too"
        print(f"torch boundary: warning: {warning}: {error}", file=sys.stderr)
        return set()


# ---- The tree and the allowlist ----


def expand_glob(given: str) -> list[str]:
    """Patterns for fnmatch, to which `**/` would mean at least one folder."""
    glob = posixpath.normpath(given.replace("\\", "/"))
    if glob.split("/")[0] in ("", ".", "..") or os.path.isabs(glob):
        raise MisuseError(f"--exclude {given!r}: a glob must name paths below ROOT, relative to it")
    first, *rest = glob.split("**/")
    return [first + "".join(tail) for tail in itertools.product(*((part, "*/" + part) for part in rest))]


def is_skipped(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in ("build", "site-packages"):
        return True
    return (folder / "pyvenv.cfg").is_file() or (folder / "conda-meta").is_dir()


def find_sources(root: Path, excluded: Sequence[str]) -> Iterator[Path]:
    """Links to folders are not followed. An unreadable folder raises: it is not clean."""
    ignored: set[Path] = set()
    in_work_tree = any(map(is_repository, root.parents))
    pending = [(root, "")]
    while pending:
        folder, prefix = pending.pop()
        if is_repository(folder) or (in_work_tree and not prefix):
            ignored |= ignored_by_git(folder)
        for entry in list(os.scandir(folder)):
            path, relative = folder / entry.name, prefix + entry.name
            if path in ignored or any(fnmatch.fnmatchcase(relative, pattern) for pattern in excluded):
                continue
            if entry.is_dir(follow_symlinks=False):
                if not is_skipped(path):
                    pending.append((path, relative + "/"))
            elif SOURCE_NAME.search(entry.name) and path.is_file():
                yield path


def find_facade(root: Path, given: Path) -> Path:
    for candidate in (root / given, given):
        if candidate.is_file():
            return candidate.resolve()
    raise MisuseError(f"--facade {given}: no such file under {root} or the working directory")


def is_facade(path: Path, facades: Sequence[Path]) -> bool:
    return (path.resolve() if path.is_symlink() else path) in facades


def check_tree(root: Path, facades: Sequence[Path], excluded: Sequence[str]) -> dict[Path, list[Violation]]:
    """Map every source but the facades to its violations, clean sources included."""
    if not root.is_dir():
        raise MisuseError(f"{root} is not a folder; ROOT is the top of the source tree")
    sources = sorted(find_sources(root, excluded))
    if not sources:
        raise MisuseError(f"no C, C++ or CUDA sources under {root} that are not excluded or ignored")
    headers = Headers(root, sources, facades)
    return {path: check_source(path, headers) for path in sources if not is_facade(path, facades)}


def allowlist_entries(allowlist: Path) -> Iterator[tuple[int, str]]:
    for line, text in enumerate(read_text(allowlist).split("\n"), 1):
        entry = re.sub(r"(^|\s)#.*", "", text).strip()
        if entry:
            yield line, posixpath.normpath(entry.replace("\\", "/"))


def why_stale(path: Path, results: dict[Path, list[Violation]]) -> str | None:
    if path in results:
        return None if results[path] else "is clean"
    return "is not a checked source file" if os.path.exists(path) else "is missing"


def check_allowlist(
    allowlist: Path, root: Path, results: dict[Path, list[Violation]]
) -> tuple[set[Path], list[Violation]]:
    """Return the excused files, and a violation for each entry that excuses nothing."""
    allowed: set[Path] = set()
    stale = []
    for line, entry in allowlist_entries(allowlist):
        path = root / os.fsdecode(entry.encode())  # As Python lists the name, under an ASCII locale too.
        reason = "is listed twice" if path in allowed else why_stale(path, results)
        if reason:
            message = f"allowlist entry {entry} {reason}; remove it"
            stale.append(Violation(located(allowlist), line, 1, message))
        else:
            allowed.add(path)
    return allowed, stale


# ---- Shared libraries ----

SHT_DYNSYM = 11
SHN_UNDEF = 0
# By ELF class, with unused fields as padding: the file header's (shoff, shentsize, shnum),
# a section's (type, offset, size, link) and a symbol's (name, shndx).
ELF_LAYOUTS = {
    1: ("32xI10xHH", "4xI8xIII", "I10xH"),
    2: ("40xQ10xHH", "4xI16xQQI", "I2xH16x"),
}
ELF_BYTE_ORDERS = {1: "<", 2: ">"}

# Itanium mangling. "nested" opens a qualified name and "length" prefixes an identifier;
# the alternatives between them hold digits that are not lengths.
MANGLED_PART = re.compile(
    r"(?P<nested>N[rVK]*[RO]?(?=\d))|T[hv][n\d_]+_|S[\dA-Z]{0,2}_|(?:T|A|Dv|DF)\d*_|L[a-z]n?\d+E|[CD]\d"
    r"|(?P<length>\d{1,6})"
)
MANGLED_NAMESPACES = tuple(f"{len(name)}{name}" for name in NAMESPACES)


def is_torch_symbol(symbol: str) -> bool:
    """True for torch's members and globals and for signatures with its types, but not for `mylib::at`."""
    offset = 0
    while symbol.startswith("_Z") and (part := MANGLED_PART.search(symbol, offset)):
        offset = part.end() + int(part["length"] or 0)
        if part["nested"] and symbol.startswith(MANGLED_NAMESPACES, offset):
            return True
        if part["length"] and TORCH_GLOBAL.fullmatch(symbol[part.end() : offset]):
            return True
    return bool(TORCH_GLOBAL.fullmatch(symbol))


def section_bytes(image: mmap.mmap, offset: int, size: int) -> bytes:
    if offset + size > len(image):
        raise ValueError("a section lies beyond the end of the file")
    return image[offset : offset + size]


def undefined_symbols(image: mmap.mmap) -> list[str]:
    header, section, symbol = (ELF_BYTE_ORDERS[image[5]] + layout for layout in ELF_LAYOUTS[image[4]])
    start, stride, count = struct.unpack_from(header, image)
    sections = [struct.unpack_from(section, image, start + i * stride) for i in range(count)]
    for kind, offset, size, link in sections:
        if kind == SHT_DYNSYM:
            names = section_bytes(image, *sections[link][1:3])
            entries = struct.iter_unpack(symbol, section_bytes(image, offset, size))
            starts = [name for name, defined_in in entries if defined_in == SHN_UNDEF]
            return [names[name : names.index(0, name)].decode("latin-1") for name in starts]
    raise ValueError("it has no dynamic symbol section; pass a linked shared library")


def check_binary(path: Path) -> list[Violation]:
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            raise MisuseError(f"--binary {path}: not an ELF file")
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
                symbols = undefined_symbols(image)
        except ValueError as error:
            raise MisuseError(f"--binary {path}: {error}") from error
        except (struct.error, LookupError, OverflowError) as error:
            raise MisuseError(f"--binary {path}: truncated or corrupt ELF file") from error
    imported = sorted(set(filter(is_torch_symbol, symbols)))
    return [Violation(located(path), 0, 0, f"imports C++ torch symbol {symbol}") for symbol in imported]


# ---- Output ----

GITHUB_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
GITHUB_PROPERTY_ESCAPES = {**GITHUB_MESSAGE_ESCAPES, ord(":"): "%3A", ord(","): "%2C"}


def display_path(path: Path, base: Path) -> str:
    """Relative to `base` for a file under it, otherwise absolute."""
    return path.as_posix().removeprefix(base.as_posix().rstrip("/") + "/")


def format_text(violation: Violation, root: Path) -> str:
    position = f":{violation.line}:{violation.column}" if violation.line else ""
    return f"{display_path(violation.path, root)}{position}: {violation.message}"


def format_github(violation: Violation, root: Path) -> str:
    """GitHub places annotations by paths relative to the checkout, which need not be ROOT."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    base = workspace if root.is_relative_to(workspace) else root
    file = display_path(violation.path, base).translate(GITHUB_PROPERTY_ESCAPES)
    position = f",line={violation.line},col={violation.column}" if violation.line else ""
    message = violation.message.translate(GITHUB_MESSAGE_ESCAPES)
    return f"::error file={file}{position},title=torch boundary::{message}"


FORMATS = {"text": format_text, "github": format_github}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_lines(lines: Sequence[str]) -> None:
    """Neither a file name the locale cannot encode nor `| head` may change the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.stdout.writelines(line + "\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# ---- Command line ----


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("root", metavar="ROOT", nargs="?", type=Path, default=Path(), help="tree to check (default: .)")
    add(
        "--facade",
        metavar="PATH",
        type=Path,
        action="append",
        default=[],
        help=f"file that may use torch, relative to ROOT; repeatable (default: {DEFAULT_FACADE})",
    )
    add("--allowlist", metavar="FILE", type=Path, help="files excused for now, one a line, relative to ROOT")
    add(
        "--exclude",
        metavar="GLOB",
        action="append",
        default=[],
        help="files or folders to skip, relative to ROOT, where * also matches /; repeatable",
    )
    add(
        "--binary",
        metavar="LIB",
        type=Path,
        action="append",
        default=[],
        help="ELF library that must import no C++ torch symbol; repeatable",
    )
    add("--format", choices=FORMATS, default="text", help="output format (default: text)")
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> int:
    root = args.root.resolve()
    facades = [find_facade(root, given) for given in args.facade] or [(root / DEFAULT_FACADE).resolve()]
    imports = [violation for library in args.binary for violation in check_binary(library)]
    excluded = [pattern for glob in args.exclude for pattern in expand_glob(glob)]
    results = check_tree(root, facades, excluded)
    allowed, stale = check_allowlist(args.allowlist, root, results) if args.allowlist else (set(), [])
    uses = [violation for path, found in results.items() if path not in allowed for violation in found]
    violations = uses + stale + imports

    print_lines([FORMATS[args.format](violation, root) for violation in violations])
    verdict = counted(len(violations), "violation") if violations else "clean"
    checked = counted(len(results) + len(args.binary), "file")
    print(f"torch boundary: {verdict} ({checked} checked, {len(allowed)} allowlisted)", file=sys.stderr)
    if uses:
        names = " or ".join(display_path(facade, root) for facade in facades)
        print(f"Wrap each use of torch in {names}, and call the wrapper.", file=sys.stderr)
    return 1 if violations else 0


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        return run(args)
    except (MisuseError, OSError) as error:
        print(f"torch boundary: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
