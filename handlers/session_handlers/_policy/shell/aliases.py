"""The documented aliases, short options and equivalent spellings of common programs. Data only."""

_KUBERNETES_RESOURCES = {
    "clusterrolebinding": "",
    "configmap": "cm",
    "cronjob": "cj",
    "customresourcedefinition": "crd crds",
    "daemonset": "ds",
    "deployment": "deploy",
    "ingress": "ing ingresses",
    "job": "",
    "namespace": "ns",
    "node": "no",
    "persistentvolume": "pv",
    "persistentvolumeclaim": "pvc",
    "pod": "po",
    "replicaset": "rs",
    "secret": "",
    "service": "svc",
    "serviceaccount": "sa",
    "statefulset": "sts",
}
_DOCKER_CONTAINER_COMMANDS = ("commit", "cp", "create", "exec", "kill", "logs", "restart", "run", "start", "stop")
_GH_RESOURCES = ("gist", "issue", "pr", "release", "repo")

SUBCOMMANDS: dict[str, str] = {
    "apt": "apt-get",
    "brew uninstall": "rm, remove",
    "bun add": "a",
    "bun install": "i",
    "bun remove": "rm, uninstall",
    "bun x": "bunx",
    "bundle install": "i",
    "cargo build": "b",
    "cargo check": "c",
    "cargo doc": "d",
    "cargo remove": "rm",
    "cargo run": "r",
    "cargo test": "t",
    "composer install": "i",
    "composer remove": "rm, uninstall",
    "composer require": "r",
    "composer update": "u, upgrade",
    "conda remove": "uninstall",
    "dnf install": "in",
    "dnf remove": "erase, rm",
    **{f"docker {name}": f"docker container {name}" for name in _DOCKER_CONTAINER_COMMANDS},
    **{f"docker {name}": f"docker image {name}" for name in ("load", "pull", "push", "save", "tag")},
    **{f"docker {name} rm": "remove" for name in ("config", "context", "network", "secret", "service", "volume")},
    "docker build": "docker image build, docker builder build, docker buildx build, docker buildx b",
    "docker compose": "docker-compose",
    "docker images": "docker image ls, docker image list",
    "docker ps": "docker container ls, docker container list, docker container ps",
    "docker rm": "docker container rm, docker container remove",
    "docker rmi": "docker image rm, docker image remove",
    "docker stack rm": "remove, down",
    "fly": "flyctl",
    "gem install": "i",
    "gem uninstall": "uni, unin, unins, uninst",
    **{f"gh {name} create": "new" for name in _GH_RESOURCES},
    **{f"gh {name} list": "ls" for name in (*_GH_RESOURCES, "run", "secret", "variable", "workflow")},
    "gh extension": "ext, extensions",
    "gh pr checkout": "co, gh co",
    "gh secret delete": "remove",
    "gh variable delete": "remove",
    "git add": "stage",
    "git blame": "annotate",
    "git push": "send-pack",
    "git remote remove": "rm",
    "git stash push": "save",
    "helm list": "ls",
    "helm uninstall": "del, delete, un",
    **{
        f"kubectl {verb} {resource}": ", ".join([f"{resource}s", *short_names.split()])
        for verb in ("create", "delete", "describe", "edit", "get", "patch", "scale", "rollout restart", "rollout undo")
        for resource, short_names in _KUBERNETES_RESOURCES.items()
    },
    "npm adduser": "add-user",
    "npm ci": "clean-install, ic, install-clean, isntall-clean",
    "npm config": "c",
    "npm config delete": "rm, del",
    "npm config set": "npm set",
    "npm dist-tag": "dist-tags",
    "npm exec": "x",
    "npm init": "create, innit",
    "npm install": "add, i, in, ins, inst, insta, instal, isnt, isnta, isntal, isntall",
    "npm install-ci-test": "cit, clean-install-test, sit",
    "npm install-test": "it",
    "npm link": "ln",
    "npm ls": "list",
    "npm owner": "author",
    "npm publish": "pu, pub, publ, publi, publis",
    "npm rebuild": "rb",
    "npm run": "run-script, rum, urn",
    "npm run start": "npm start",
    "npm run test": "npm test, npm t, npm tst",
    "npm uninstall": "r, remove, rm, un, unlink, uni, unin, unins, uninst",
    "npm unpublish": "unp, unpub",
    "npm update": "u, up, upgrade, udpate",
    "npm version": "verison",
    "npm view": "info, show, v",
    **{f"pnpm {name}": "" for name in ("add", "audit", "exec", "outdated", "publish", "why")},
    "pnpm dlx": "pnpx",
    "pnpm install": "i",
    "pnpm link": "ln",
    "pnpm list": "ls",
    "pnpm remove": "rm, un, uni, uninstall",
    "pnpm run": "run-script",
    "pnpm run test": "pnpm test, pnpm t, pnpm tst",
    "pnpm update": "up, upgrade",
    "pnpm recursive": "m, multi",
    **{f"podman {name}": f"podman container {name}" for name in (*_DOCKER_CONTAINER_COMMANDS, "rm")},
    "podman push": "podman image push",
    "podman rmi": "podman image rm",
    "pulumi destroy": "down, dn",
    "pulumi up": "update",
    "terraform state mv": "move",
    "terraform state rm": "remove",
    "uv pip list": "ls",
    "uv tool run": "uvx",
    "uv tool upgrade": "update",
    "uv venv": "virtualenv, v",
    "vercel": "vc",
    "vercel remove": "rm",
    **{f"yarn {name}": "" for name in ("add", "dlx", "exec", "info", "install", "list", "remove", "run", "why")},
    "yarn publish": "yarn npm publish",
    "yarn upgrade": "up",
    "yum remove": "erase",
}
"""Each canonical command, with its aliases. An alias of one word replaces the command's last word, unless it is in
`PROGRAM_ALIASES`."""

PROGRAM_ALIASES = frozenset({"apt-get", "bunx", "docker-compose", "flyctl", "pnpx", "uvx", "vc"})

_PIP_INSTALL = "-U --upgrade, -e --editable=, -r --requirement=, -i --index-url=, -t --target=, -c --constraint="

OPTIONS: dict[str, str] = {
    "apt": "-y --yes, --assume-yes --yes",
    "cargo": "-p --package=, -F --features=",
    "cargo build": "-r --release",
    "cargo install": "-f --force",
    "cargo publish": "-n --dry-run",
    "cargo run": "-r --release",
    "chgrp": "-R --recursive",
    "chmod": "-R --recursive",
    "chown": "-R --recursive",
    "cp": "-f --force, -r --recursive, -R --recursive",
    "curl": "-X --request=, -d --data=, -F --form=, -T --upload-file=, -o --output=, -H --header=, -u --user=, "
    "-k --insecure, -L --location, -O --remote-name",
    "docker compose down": "-v --volumes",
    "docker compose rm": "-f --force, -s --stop, -v --volumes",
    "docker compose up": "-d --detach",
    **{
        f"docker {name} prune": "-a --all, -f --force" for name in ("builder", "container", "image", "system", "volume")
    },
    "docker exec": "-u --user=, -e --env=, -i --interactive, -t --tty",
    "docker push": "-a --all-tags",
    "docker rm": "-f --force, -v --volumes",
    "docker rmi": "-f --force",
    "docker run": "-v --volume=, -p --publish=, -u --user=, -e --env=, -d --detach, -i --interactive, -t --tty, "
    "--net --network=",
    "docker volume rm": "-f --force",
    "gh": "-R --repo=",
    "gh api": "-X --method=, -f --raw-field=, -F --field=, -H --header=",
    "gh pr close": "-d --delete-branch",
    "gh pr merge": "-d --delete-branch, -m --merge, -r --rebase, -s --squash",
    "gh pr review": "-a --approve, -r --request-changes",
    "gh release delete": "-y --yes",
    "git": "-f --force",
    "git add": "-A --all, -u --update, -p --patch",
    "git branch": "-d --delete, -D --delete --force, -m --move, -M --move --force, -c --copy, -C --copy --force, "
    "-r --remotes, -a --all",
    "git cherry-pick": "-n --no-commit, -e --edit, -s --signoff",
    "git clean": "-n --dry-run, -i --interactive, -e --exclude=",
    "git commit": "-a --all, -n --no-verify, -m --message=, -F --file=, -s --signoff",
    "git fetch": "-p --prune, -t --tags",
    "git merge": "-m --message=, -s --strategy=, -X --strategy-option=",
    "git pull": "-r --rebase, -p --prune",
    "git push": "-d --delete, -u --set-upstream, -n --dry-run, -o --push-option=, --branches --all",
    "git rebase": "-i --interactive, -x --exec=",
    "git reset": "-q --quiet, -p --patch",
    "git restore": "-S --staged, -W --worktree, -s --source=, -p --patch",
    "git stash": "-u --include-untracked, -a --all, -m --message=",
    "git switch": "-c --create=, -C --force-create=, -d --detach, --discard-changes --force",
    "git tag": "-d --delete, -a --annotate, -l --list, -m --message=",
    "helm": "-n --namespace=",
    "kill": "-KILL -9, -SIGKILL -9, -s --signal=",
    "kubectl": "-n --namespace=, -A --all-namespaces, -l --selector=, -o --output=, --context --context=",
    "kubectl apply": "-f --filename=, -k --kustomize=, -R --recursive",
    "kubectl delete": "-f --filename=, -k --kustomize=, -R --recursive",
    "kubectl exec": "-i --stdin, -t --tty, -c --container=",
    "ln": "-f --force, -s --symbolic",
    "mv": "-f --force",
    "npm": "-g --global, -f --force, -D --save-dev, -y --yes, -w --workspace=, -C --prefix=, --location --location=",
    "npm install": "-E --save-exact, -O --save-optional, -P --save-prod",
    "pip install": _PIP_INSTALL,
    "pip uninstall": "-y --yes, -r --requirement=",
    "pnpm": "-g --global, -D --save-dev, -r --recursive, -F --filter=, -C --dir=",
    "rm": "-f --force, -r --recursive, -R --recursive, -d --dir",
    "rsync": "-a --archive, -r --recursive, --del --delete",
    "sed": "-i --in-place, -e --expression=",
    "tar": "-x --extract, --get --extract, -c --create, -f --file=, -C --directory=, -P --absolute-names",
    "uv": "-U --upgrade, -p --python=",
    "uv pip install": _PIP_INSTALL,
    "wget": "-O --output-document=, -r --recursive, -i --input-file=",
    "yarn": "-D --dev, --cwd --cwd=",
}
"""For a command and its subcommands: each option, then its canonical form. A final `=` means that it takes a value."""

IMPLIED_ARGUMENTS: dict[str, dict[str, str]] = {
    "git checkout": {r"\./?": ". --", "-B": "-b"},
    **{f"git {name}": {r"\+(\S+)": r"\1 --force"} for name in ("fetch", "pull")},
    "git push": {
        r"--force-w[a-z-]*(?:=.*)?": "--force",
        r"--mirror": "--force --delete",
        r"--prune": "--delete",
        r"\+?:(?:refs/heads/)?(\S+)": r"\1 --delete",
        r"\+(?:[^:\s]+:)?(?:refs/heads/)?(\S+)": r"\1 --force",
        r"[^-:\s][^:\s]*:(?:refs/heads/)?(\S+)": r"\1",
        r"refs/heads/(\S+)": r"\1",
    },
    "kill": {r"--signal=(?:9|(?:SIG)?KILL)": "-9"},
    "npm": {r"--location=global": "--global"},
    "rsync": {r"--delete-[a-z]+": "--delete"},
}
"""For a command and its subcommands: a regular expression for an argument, and the arguments that it implies.
Unlike an alias, this holds in one direction only: a rule for `--force-with-lease` does not cover `+main`."""

IMPLIED_COMMANDS: dict[str, dict[str, str]] = {
    "apt purge": {"": "apt remove"},
    "npm exec": {"": "npx"},
    "npm install-test": {"": "npm install"},
    "pnpm": {"": "pnpm run"},
    "pnpm run": {"": "pnpm"},
    "terraform apply": {"-destroy": "terraform destroy", "--destroy": "terraform destroy"},
    "tofu apply": {"-destroy": "tofu destroy", "--destroy": "tofu destroy"},
    "yarn": {"": "yarn run"},
    "yarn run": {"": "yarn"},
}
"""For a command: an option, or "" for any use, and the other command that it then implies."""

SCOPE_COMMANDS: dict[str, int] = {
    "composer global": 0,
    "pnpm recursive": 0,
    "yarn global": 0,
    "yarn workspace": 1,
    "yarn workspaces foreach": 0,
}
"""Commands that run another subcommand of the same program, with the number of operands that precede it."""

KUBERNETES_ALL_RESOURCES = ("cronjob", "daemonset", "deployment", "job", "pod", "replicaset", "service", "statefulset")
"""The resource types that `all` stands for, as in `kubectl delete all`."""

SINGLE_DASH_PROGRAMS = frozenset({"ffmpeg", "find", "go", "java", "kill", "openssl", "terraform", "tofu", "xcodebuild"})
"""Programs whose `-name` is one option, not a cluster of letters."""

NON_LAUNCHERS = frozenset(
    {
        *("ack", "ag", "apk", "apt", "brew", "chgrp", "chmod", "chown", "command", "cp", "curl", "dnf", "dpkg"),
        *("echo", "egrep", "fgrep", "grep", "printf", "rg", "which"),
        *("export", "gh", "git", "help", "info", "killall", "less", "ln", "man", "mkdir", "more", "mv", "pgrep"),
        *("pip", "pkill", "ps", "rm", "rmdir", "tar", "tee", "touch", "unzip", "wget", "whereis", "yum", "zip"),
    }
)
"""Programs whose arguments are data even if they look like a command."""

SUBCOMMAND_PROGRAMS = frozenset(
    {
        *("aws", "az", "bun", "bundle", "cargo", "conda", "deno", "docker", "dotnet", "firebase", "fly", "gcloud"),
        *("gem", "go", "gradle", "gsutil", "hatch", "helm", "heroku", "jest", "just", "kubectl", "make", "mise", "mvn"),
        *("mypy", "node", "npm", "nvm", "pdm", "pipenv", "pipx", "pixi", "pnpm", "podman", "poetry", "pulumi"),
        "pytest",
        *("python", "ruff", "rustup", "supabase", "systemctl", "terraform", "tofu", "uv", "vercel", "vitest", "yarn"),
    }
)
"""Programs whose own subcommands and operands often share a name with a program, as in `docker rm`."""

LAUNCH_MARKERS = frozenset({"--", "--command", "--run", "-c", "dlx", "exec", "run", "shell", "ssh", "x"})
"""Arguments after which a program commonly takes a command."""
