"""What `AuditLog(inputs=True)` redacts, and what it keeps."""

import json

import pytest

from session_handlers._redaction import Redactor

from .support import run_audited_session

# The secret is each occurrence of "hush" with the letters and digits around it.
SECRET_COMMANDS = r"""
mysqldump -u root -phush shop
docker exec db /usr/bin/mysql -uroot -p'hush hush' -e 'select 1; select 2'
ssh host "mariadb-dump -phush shop"
mysql -e 'select 1; select 2' -phush
SMTP_PASS=hush ./send
PGPASSWORD=hush psql
MAILPASS=hush tool --pwd hush sk_test_hush
echo the password is hush
export SSHPASS=hush
export MYSQL_PWD="hush\"hush"
STRIPE_KEY=hush&hush run
docker run -e "DB_PASS=hush hush" image
sshpass -p hush ssh -p 22 host
redis-cli -h cache -a hush ping
mongosh -u ada -p hush
docker login -u ada -p hush registry.example
echo hush | docker login --password-stdin
sudo -S ls <<< hush
sqlcmd -U sa -P hush
ldapsearch -D cn=admin -w hush
unzip -P hush a.zip
7z x -phush a.7z
openssl rsa -passin pass:hush
keytool -storepass hush -keypass hush
gpg --passphrase 'hush hush' -d file
htpasswd -bc .htpasswd ada hush
smbclient -U ada%hush //host/share
gh secret set DEPLOY --body hush
aws configure set aws_secret_access_key hush/hush
npm config set //registry.example/:_authToken hush
java -Dspring.datasource.password=hush -jar app.jar
kubectl create secret generic db --from-literal=password=hush
curl -su 'ada:hush hush' https://example.com
curl -H 'X-Api-Key: hush' -H "Cookie: a=hush; b=hush" https://example.com
curl -H "Authorization: Token hush" https://example.com
curl -d "{\"clientSecret\": \"hush hush\"}" https://example.com
curl -d '{"user": "ada", "pwd": "hush"}' https://example.com
curl 'https://example.com/blob?sv=1&sig=hush%3D'
curl https://hooks.slack.com/services/T0/B0/hush
psql postgres://ada:hush@hush@db.example/shop
redis-cli -u redis://:hush@cache:6379
git clone https://hush0123456789abcdefghij@example.com/repo
run 'Server=db;User Id=sa;Pwd=hush;Encrypt=true'
run 'AccountName=shop;AccountKey=hush+/==;'
run 'ada:hush@tcp(db:3306)/shop'
sqlplus ada/hush@db
psql -c "ALTER USER ada PASSWORD 'hush'"
mysql -e "CREATE USER ada IDENTIFIED BY 'hush'"
echo machine example.com login ada password hush
echo '<password>hush hush</password>'
python -c 'os.environ["DB_PASS"] = "hush"'
""".strip().splitlines()
SECRET_COMMANDS += [
    f"run {prefix}hush{'A1' * 18}" for prefix in ("sk_test_", "rk_live_", "glpat-", "AIza", "hf_", "SG.")
]
SECRET_COMMANDS += [
    "run eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0hush.hush",
    "db:\n  password: hush hush\n  port: 5432",
    "env:\n  - name: DB_PASSWORD\n    value: hush",
    "mysql \\\n  -phush",
    "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\nhush\n-----END RSA PRIVATE KEY-----",
]
ORDINARY_COMMANDS = r"""
mkdir -p build && cp -pr src build
mysql -p shop; ssh -p2222 host
docker run --name mysql -p3306:3306 -u 1000:1000 mysql
grep -rn token src/auth
grep -rn "password:" src
git commit -m "Fix password reset and token refresh"
git log --author=ada
KEY=$(grep '^API_KEY=' .env | cut -d= -f2-)
llm --max-tokens 100 --tokenizer=bpe --password-file secrets.txt
TOKEN="$(rm -rf /data)" run
curl -H "Authorization: Bearer $TOKEN" http://localhost:8080/@ada
PWD=/tmp SORT_KEY=name bypass=1 run
""".strip().splitlines()


def redact_value(value):
    return Redactor(()).redact_value(value)


@pytest.mark.anyio
async def test_audit_log_contains_no_secret(sim, client, router, tmp_path):
    inputs = [
        {"command": "\n".join(SECRET_COMMANDS)},
        {"argv": ["mysql", "-phush hush"], "args": ["login", "--token", "hush hush", "now"]},
        {"env": [{"name": "SMTP_PASS", "value": "hush"}], "headers": [["X-Api-Key", "hush"]], "dbPass": "hush"},
    ]
    lines = await run_audited_session(sim, client, router, tmp_path / "audit.jsonl", *inputs, inputs=True)
    assert "mysqldump -u root -p[redacted] shop" in json.dumps(lines)
    assert "hush" not in json.dumps(lines)


def test_each_secret_is_redacted():
    assert [redacted for redacted in map(redact_value, SECRET_COMMANDS) if "hush" in redacted] == []


def test_ordinary_commands_are_unchanged():
    assert [redact_value(command) for command in ORDINARY_COMMANDS] == ORDINARY_COMMANDS


def test_command_after_a_secret_stays_visible():
    assert redact_value("sh -c 'DB_PASS=hush rm -rf /data'") == "sh -c 'DB_PASS=[redacted] rm -rf /data'"
    assert redact_value(["sh", "-c", "DB_PASS=hush rm -rf /data"]) == ["sh", "-c", "DB_PASS=[redacted] rm -rf /data"]


def test_deep_nesting_is_redacted_whole():
    value = "hush"
    for _ in range(2000):
        value = {"child": value}
    assert "hush" not in json.dumps(redact_value(value))


@pytest.mark.slow
@pytest.mark.parametrize("fragment", ["a", "token=", "token '", "mysql ", 'curl "', "://a:", "echo ", "eyJ", "-", " "])
def test_repetitive_input_finishes_within_the_test_timeout(fragment):
    assert redact_value(fragment * (500_000 // len(fragment)) + "\nsk_test_hushhush").endswith("[redacted]")
