"""Predefined rules for `Policy(extends=[...])`."""

from collections.abc import Mapping, Sequence

from .rules import CodingRule, Rule, Verdict
from .secret_rules import LenientSecretRule, NamedFileRule, SecretRule
from .shell.programs import READ_ONLY_GIT_COMMANDS, READ_ONLY_PROGRAMS

_EXACT_COMMANDS = (
    *("git branch", "git branch -a", "git branch -r", "git branch -v", "git branch -vv", "git branch -av"),
    *("git branch --all", "git branch --show-current", "git reflog", "git remote", "git remote -v", "git tag"),
    *("git config user.email", "git config user.name"),
    *("git --version", "node --version", "python --version", "python3 --version", "hostname", "ps aux", "ps -ef"),
)
_WRAPPERS = ("command -v", "time", "timeout", "xargs")  # the wrapped command needs its own rule
_SECRET_PATHS = (
    *(".env", ".env.*", ".envrc", "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
    *("*.env", ".env[_-]*", ".dev.vars", ".secrets", "*.tfstate", "*.tfstate.backup", "*.tfvars", ".terraformrc"),
    *("*.tfstate.*.backup", ".env~", ".flaskenv", ".authinfo", ".bash_history", ".zsh_history"),
    *("id_rsa.bak", "id_rsa.old", "id_ed25519.bak", "id_ed25519.old", "deploy_key", "*.secret"),
    *("*.jks", "*.keystore", "*.kdbx", "*.p8", "*.ppk", "id_ecdsa_sk", "id_ed25519_sk", "kubeconfig", "*.kubeconfig"),
    *(".htpasswd", ".vault-token", ".vault_pass", ".my.cnf", ".s3cfg", ".boto", ".dockercfg", "**/.cargo/credentials"),
    *("**/.gem/credentials", "**/.m2/settings.xml"),
    *(".netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials"),
    *("**/.ssh/**", "**/.aws/**", "**/.azure/**", "**/.gnupg/**", "**/.kube/**", "**/.docker/config.json"),
    *("**/.config/gcloud/**", "**/.config/gh/**", "/etc/shadow", "/proc/**/environ", "/run/secrets/**"),
    *("/var/run/secrets/**", "/proc/*/root/**"),  # the same files, through standard symlinks
    *(f"{stem}.{extension}" for stem in ("credentials", "secrets") for extension in ("json", "toml", "yaml", "yml")),
    *("*[._-]credentials.json", "credentials.tfrc.json", "client_secret*.json", "*.tfvars.json"),
    *("service[_-]account*.json", "serviceAccount*.json", "*[_-]key.json", "token.json"),
    *("credentials.ini", "local.settings.json"),
    *(f"secrets.*.{extension}" for extension in ("json", "toml", "yaml", "yml")),
)
_SECRET_FILE_NAMES = ("credentials.csv", "credentials.txt", "credentials.xml", "wp-config.php")
_WRITABLE_DIRECTORIES = ("./**", "/mnt/session/outputs/**", "/mnt/memory/**")
_READABLE_DIRECTORIES = (*_WRITABLE_DIRECTORIES, "/mnt/session/uploads/**")
_SECRET_REASON = "It may hold secrets, so go on without it."

PRESETS: Mapping[str, Mapping[Verdict, Sequence[Rule]]] = {
    "coding": {
        "allow": [CodingRule(f"{tool}(preset:coding)") for tool in ("Bash", "Read", "Write", "Edit", "Glob", "Grep")],
        "escalate": [
            LenientSecretRule(f"{tool}({path})", reason="It may hold secrets.")
            for path in (*_SECRET_PATHS, *_SECRET_FILE_NAMES)
            for tool in ("Read", "Write")
        ],
    },
    "read_only_shell": {
        "allow": [
            *(Rule(f"Bash({prefix} *)") for prefix in (*sorted(READ_ONLY_PROGRAMS), *_WRAPPERS)),
            *(Rule(f"Bash(git {prefix} *)") for prefix in READ_ONLY_GIT_COMMANDS),
            *(Rule(f"Bash({command})") for command in _EXACT_COMMANDS),
        ]
    },
    "secrets": {
        "deny": [
            *(
                SecretRule(f"{tool}({path})", reason=_SECRET_REASON)
                for path in _SECRET_PATHS
                for tool in ("Read", "Write")
            ),
            *(
                NamedFileRule(f"{tool}({path})", reason=_SECRET_REASON)
                for path in _SECRET_FILE_NAMES
                for tool in ("Read", "Write")
            ),
            *(Rule(f"Bash({command})", reason=_SECRET_REASON) for command in ("env", "printenv *", "set", "export -p")),
        ]
    },
    "workspace_reads": {
        "allow": [Rule(f"{tool}({path})") for path in _READABLE_DIRECTORIES for tool in ("Read", "Glob", "Grep")]
    },
    "workspace_writes": {
        "allow": [Rule(f"{tool}({path})") for path in _WRITABLE_DIRECTORIES for tool in ("Write", "Edit")],
        "deny": [
            Rule(f"Write({path})", reason="git runs commands named there, so change it through git.")
            for path in ("**/.git/**", ".gitconfig", "**/.config/git/**")
        ],
    },
}
"""The rules of each preset, by verdict."""
