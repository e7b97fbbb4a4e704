"""Classifies environment variables by what setting or expanding them can do."""

import re

_HARMLESS_ASSIGNMENT = re.compile(
    r"(?:CI|NO_COLOR|FORCE_COLOR|CLICOLOR(?:_FORCE)?|TERM|COLUMNS|LANG|LC_[A-Z]+|VERBOSE|LOG_?LEVEL|DO_NOT_TRACK"
    r"|PYTHON(?:UNBUFFERED|DONTWRITEBYTECODE|HASHSEED|UTF8|IOENCODING|FAULTHANDLER|DEVMODE)|NODE_NO_WARNINGS"
    r"|RUST_(?:BACKTRACE|TEST_THREADS)|CARGO_(?:TERM_COLOR|INCREMENTAL|BUILD_JOBS)|CGO_ENABLED|GO(?:OS|ARCH|MAXPROCS)"
    r"|GO111MODULE)=[\w.-]*"
    r"|(?:DEBUG|RUST_LOG)=[\w:*,=-]*|TZ=[\w+-]+(?:/\w+)?"
    r"|(?:NODE|RAILS|RACK|MIX|APP|FLASK)_ENV=(?:test|testing|dev|development)|(?:GIT_|GH_)?PAGER=(?:cat)?"
    r"|(?:(?:GIT_(?:SEQUENCE_)?)?EDITOR|VISUAL)=(?:true|:)?|GIT_MERGE_AUTOEDIT=no|RUSTC_WRAPPER=|GOPROXY=off"
    r"|(?:PIP_NO_INPUT|npm_config_yes|YARN_ENABLE_IMMUTABLE_INSTALLS|DOTNET_(?:NOLOGO|CLI_TELEMETRY_OPTOUT|ROLL_FORWARD)"
    r"|CARGO_NET_OFFLINE|CARGO_PROFILE_[A-Z_]+|RUST_MIN_STACK|GOEXPERIMENT|GOMEMLIMIT|UV_(?:NO_SYNC|OFFLINE|FROZEN)"
    r"|PYTEST_DISABLE_PLUGIN_AUTOLOAD|PYTHONWARNINGS|CMAKE_BUILD_PARALLEL_LEVEL|GIT_OPTIONAL_LOCKS)=\w*"
    r"|(?:GRADLE_OPTS|MAVEN_OPTS|JAVA_OPTS|JAVA_TOOL_OPTIONS|SBT_OPTS)=(?:-X(?:mx|ms|ss)\d+[kmgKMG] ?)+"
    r"|GIT_TERMINAL_PROMPT=0|GOWORK=off|GOTOOLCHAIN=(?:local|auto)"
    r"|GOFLAGS=-(?:mod=\w+|buildvcs=false|count=1)|IFS="
    r"|NODE_OPTIONS=(?:--(?:max[-_]old[-_]space[-_]size=\d+|experimental-vm-modules|no-warnings) ?)+"
    r"|RUST(?:DOC)?FLAGS=-[DAW] ?warnings",
    re.ASCII,
)
_SENSITIVE_VARIABLE = re.compile(
    # Variables of the shell, the loader and the compilers.
    r"HOME|ENV|IFS|PS\d|TMPDIR|TMOUT|PWD|OLDPWD|USER|LOGNAME|TZ|TERM\w*|LANG\w*|POSIXLY_CORRECT|VISUAL|BROWSER|TAPE"
    r"|CC|CXX|CPP|LD|AR|AS|RM|MAKE\w*|DESTDIR|PREFIX|ZDOTDIR|GO[A-Z0-9]*|GZIP|BZIP2?|(?:UN)?ZIP\w*|MAGIC"
    # Each tool's own namespace.
    r"|(?:BASH|LD_|DYLD_|GCONV|GLIBC|LC_|LESS|GIT|GH_|GL_|GLAB|SSH|SSL|GNUPG|XDG_|PYTHON|PYTEST_|PIP_|UV_|POETRY_|CONDA"
    r"|VIRTUAL_ENV|NODE|NPM_|PNPM_|YARN_|BUN_|DENO_|COREPACK_|CARGO|RUST|CGO_|JAVA|_JAVA|JDK_|MAVEN|GRADLE|DOTNET_|MSBUILD"
    r"|RUBY|GEM|BUNDLE|PERL|PHP|COMPOSER|ERL_|ELIXIR|MIX_|CMAKE_|MISE_|JUST_|DOCKER|KUBE|AWS_|AZURE_|GOOGLE_|CLOUDSDK_"
    r"|TF_|PG|MYSQL|CURL|WGET|RIPGREP|HUSKY|LEFTHOOK|PRE_COMMIT)\w*"
    # Names that commonly select a program, a search path, a configuration, a server or a credential.
    r"|(?!(?:FILE|DIR|REPO|SRC|LOG|OUTPUT|PROJECT)_PATH$)"
    r"\w*(?:PATH|SHELL|PAGER|EDITOR|PROXY|FLAGS|OPTS?|OPTIONS|RUNNER|WRAPPER|COMMAND|CMD|ASKPASS|_HOME|_HOST|_URL|_ENV"
    r"|_PROFILE|_CONFIG\w*|_BIN|_BINARY|EXECUTABLE|TOKEN|SECRET|PASSWORD|_KEY)"
    r"|(?i:\w*_proxy|npm_config_\w*)|histchars|auto_resume"
)
_PUBLIC_VARIABLE = re.compile(
    r"HOME|PATH|PWD|OLDPWD|USER|UID|SHELL|TERM|LANG|TMPDIR|HOSTNAME|OSTYPE|RANDOM|SECONDS|BASH_VERSION|CI|NODE_ENV"
    r"|VIRTUAL_ENV|CONDA_PREFIX|PYTHONPATH|GO(?:PATH|ROOT|BIN)|(?:JAVA|CARGO|ANDROID)_HOME|[$!#]"
)


def is_harmless_assignment(text: str) -> bool:
    """Whether `NAME=value` changes only a program's output, locale or build mode."""
    return bool(_HARMLESS_ASSIGNMENT.fullmatch(text))


def is_sensitive_variable(name: str) -> bool:
    """Whether the shell or a common program reads the variable `name`, which may be exported already."""
    return bool(_SENSITIVE_VARIABLE.fullmatch(name.removesuffix("+")))


def is_public_variable(name: str) -> bool:
    """Whether the variable `name` is known to hold no secret."""
    return bool(_PUBLIC_VARIABLE.fullmatch(name))
