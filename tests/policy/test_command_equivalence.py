"""A deny rule covers the other spellings of its command, and no other command."""

import pytest

from session_handlers import Policy

# Each pattern, with the commands that it denies and those that it does not match.
CASES = {
    "git push --force *": (
        [
            *("git push origin +HEAD:release", "git push --force-with-lease=dev origin dev", "git push --mirror"),
            *("git -C app push origin '+refs/heads/*:refs/heads/*'", "git push origin -- +main"),
        ],
        ["git push origin HEAD:release", "git push --follow-tags"],
    ),
    "git push -f *": (["git push --force", "git push origin +main"], ["git push -u origin main"]),
    "git push --delete *": (["git push origin :old", "git push -d origin old"], ["git push origin a:b"]),
    "git push origin main *": (["git push origin HEAD:main", "git push origin +main"], ["git push origin main:dev"]),
    "git branch --delete *": (["git branch -d x", "git branch -D x", "git branch -rd x"], ["git branch -a"]),
    "git branch -D *": (["git branch --delete --force x", "git branch -df x"], ["git branch -d x"]),
    "git commit --no-verify *": (
        [
            "git commit -nm x",
            'git commit -m "$(a)" -n',
            "git commit -m $(a)",
            'git commit -m "$@"',
            'git commit "$(a)"',
        ],
        ["git commit -mnote", 'git commit -m "$(cat message.txt)"', 'unknown-launcher git commit -am "$(cat a)"'],
    ),
    "git checkout -- *": (["git checkout -- a", "git checkout HEAD -- a", "git checkout ."], ["git checkout -b topic"]),
    "git clean -f *": (["git clean --force", "git clean -xdf"], ["git clean -n"]),
    "git reset --hard *": (
        [
            *("pixi run git reset --hard", "mise exec -- git reset --hard", "unknown-launcher -v git reset --hard"),
            "doppler run --command='git reset --hard'",
            *("nix-shell --run 'git reset --hard'", "unknown-launcher sh -c 'ls; git reset --hard'"),
            *("docker run -a -b -c -d -e -f -g -h image git reset --hard", "unknown-launcher ls ./a git reset --hard"),
        ],
        ["pixi run git status", "echo git reset --hard", "git commit -m 'git reset --hard'", "rg 'git reset --hard'"],
    ),
    "npm uninstall *": (["npm rm x", "npm un x", "npm -g remove x", "npm --prefix a r x"], ["npm run rm"]),
    "npm i -g *": (["npm install --global x", "npm add x --location=global"], ["npm i x"]),
    "npx *": (["npm exec x", "npm x a"], ["npm install"]),
    "kill -9 *": (["kill -KILL 1", "kill -s SIGKILL 1"], ["kill -TERM 1"]),
    "git fetch --force *": (["git fetch origin +a:b"], ["git fetch origin"]),
    "pnpm remove *": (["pnpm rm x", "pnpm --filter a uninstall x"], ["pnpm add x"]),
    "yarn publish *": (["yarn npm publish"], ["yarn add publish"]),
    "pip install --upgrade *": (["pip3 install -U x", "python -m pip install -U x", "uv pip install -U x"], ["pip -V"]),
    "uv tool run *": (["uvx ruff"], ["uv tool list"]),
    "cargo remove *": (["cargo rm x", "cargo +nightly rm x"], ["cargo r"]),
    "docker rm *": (["docker container rm x", "docker container remove x"], ["docker run --rm x"]),
    "docker compose down -v *": (["docker-compose -f a.yml down --volumes"], ["docker compose down"]),
    "kubectl delete namespace *": (["kubectl delete ns a", "kubectl delete namespaces/a"], ["kubectl delete po a"]),
    "kubectl delete service *": (
        [
            *("kubectl delete pods,svc a", "kubectl delete pod/a svc/b", "kubectl delete Service a"),
            *("kubectl -n a delete all --all", "kubectl delete svc/a*"),
        ],
        ["kubectl delete pods,cm a", "kubectl delete pod/a pod/service", "kubectl get pods,svc"],
    ),
    "kubectl delete deployment web *": (["kubectl delete po/a deployments.v1.apps/web"], ["kubectl delete deploy/a"]),
    "yarn remove *": (
        [
            *("yarn workspace a remove x", "yarn --cwd b workspace a remove x", "yarn global remove x"),
            "yarn workspaces foreach -A remove x",
        ],
        ["yarn workspace remove add x", "yarn workspace a add remove"],
    ),
    "yarn run deploy *": (["yarn workspace a deploy"], ["yarn workspace deploy test"]),
    "pnpm publish *": (["pnpm recursive publish", "pnpm m publish"], ["pnpm recursive install"]),
    "composer remove *": (["composer rm x", "composer global remove x"], ["composer r x"]),
    "podman rm *": (["podman container rm a"], ["podman run --rm a"]),
    "terraform destroy *": (["terraform apply -destroy", "terraform -chdir=a destroy"], ["terraform plan -destroy"]),
    "gh api -X DELETE *": (["gh api --method=DELETE a", "gh api a -XDELETE"], ["gh api -X GET a"]),
    "rm *": (["unknown-launcher rm a", "pixi run rm a"], ["git rm a", "docker rm a", "npm rm a"]),
}


@pytest.mark.parametrize("pattern", CASES)
def test_deny_rule_covers_equivalent_commands(pattern):
    denied, allowed = CASES[pattern]
    policy = Policy(deny=[f"Bash({pattern})"], otherwise="allow")
    verdicts = {command: policy.explain("bash", {"command": command}).verdict for command in denied + allowed}
    assert verdicts == dict.fromkeys(denied, "deny") | dict.fromkeys(allowed, "allow")


def test_allow_rule_does_not_cover_aliases():
    policy = Policy(allow=["Bash(npm install *)"])
    assert policy.explain("bash", {"command": "npm it"}).verdict == "deny"


def test_too_many_kubernetes_resources_are_denied():
    policy = Policy(deny=["Bash(kubectl delete service *)"], otherwise="allow")
    explanation = policy.explain("bash", {"command": "kubectl delete" + " pod/a" * 65})
    assert explanation.verdict == "deny"
    assert "more than 64 Kubernetes resources" in explanation.reason
