import json
import subprocess

import pytest

from vmplan import values
from vmplan.credentials import blanked


def command(line):
    return str(subprocess.CalledProcessError(1, line.split()))


PEM = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\nS3CRET\n-----END OPENSSH PRIVATE KEY-----"
COMMANDS = [
    "ipmitool -I lanplus -U admin -P S3CRET kept",
    "/usr/bin/sshpass -p S3CRET kept",
    "fence_ipmilan -a bmc -p S3CRET kept",
    "mysql -u root -pS3CRET kept",
    "curl -s -u admin:S3CRET kept",
    "curl --user admin:S3CRET kept",
    "redis-cli -a S3CRET kept",
    "docker login -p S3CRET kept",
    "openstack --os-password S3CRET kept",
    "tool --client-secret=S3CRET kept",
    "tool -password S3CRET kept",
    "tool --pass S3CRET kept",
    "curl -sfu admin:S3CRET kept",
    "curl --cert client.pem:S3CRET -u admin:S3CRET kept",
    "govc vm.power -u root:S3CRET@vc kept",
    "virsh secret-set-value 6a085 S3CRET== kept",
    "virsh set-user-password --encrypted web root S3CRET kept",
    "ipmitool user set password 2 S3CRET kept",
]
SECRETS = [
    "https://admin:ab/S3CRET@kept/x",
    "https://admin:S3CRET/a@b@kept/x",
    "https://S3CRET@kept/x",
    "redis://:S3CRET@kept",
    "root:S3CRET@tcp(kept:3306)/db",
    "https://h/x?X-Amz-Signature=S3CRET&kept=1",
    "https://h/x?sv=1&sig=S3CRET&kept=1",
    "https://h/x?temp_url_sig=S3CRET kept",
    "https://h/x?key=S3CRET&kept=1",
    "Proxy-Authorization: Basic S3CRET= kept",
    "Authorization: token S3CRET kept",
    'Authorization: Digest username="a", response="S3CRET" kept',
    "{'Authorization': 'Bearer S3CRET', 'kept': 1}",
    "Cookie: a=1; session=S3CRET kept",
    "X-Auth-Token: S3CRET kept",
    "refused Bearer S3CRET kept",
    "sent Basic YTpS3CRET=== kept",
    "password: S3CRET kept",
    "password = 'a S3CRET' kept",
    "password=a,S3CRET kept",
    "password=not,S3CRET kept",
    "kept password='cut S3CRET",
    "IPMI_PASS=S3CRET kept",
    "pass=/S3CRET kept",
    "ONE_AUTH=oneadmin:S3CRET kept",
    "auth=('admin', 'S3CRET') kept",
    "Server=db;Pwd={a;S3CRET};kept=1",
    "AccountKey=S3CRET==;kept=1",
    '{"accessToken":"S3CRET","kept":1}',
    json.dumps({"password": 'a" S3CRET', "kept": 1}),
    json.dumps(json.dumps({"password": 'a" S3CRET', "kept": 1})),
    repr(json.dumps(json.dumps({"password": "a S3CRET", "kept": 1}))),
    "<graphics passwd='S3CRET' kept='1'/>",
    "<PASSWORD><![CDATA[S3CRET]]></PASSWORD> kept",
    "<adminPassword>S3CRET</adminPassword> kept",
    f"{PEM} kept",
    f"kept {PEM[:-34]}",
    f"{PEM[36:]} kept",
    f"kept {PEM}",
    r'{"url":"https:\/\/bob:S3CRET@kept\/i"}',
    r"https://h/x?sv=1\u0026sig=S3CRET kept",
    "--data-urlencode 'password=ab S3CRET' kept",
    '{"password":\n    "S3CRET", "kept": 1}',
    '{"name":"DB_PASSWORD","value":"S3CRET","kept":1}',
    '{"adminPass": "S3CRET", "kept": 1}',
    "| adminPass    | S3CRET |\n| name | kept |",
    "file=rbd:pool/img:id=libvirt:key=S3CRET== kept",
    "-object secret,id=s0,data=S3CRET,format=kept",
    "ALTER ROLE vm WITH PASSWORD 'a S3CRET' kept",
    '{"ticket":"PVE:root@pam:65A1::S3CRET","kept":1}',
    "\x1b[31mpassword\x1b[0m=\x1b[1mS3CRET\x1b[0m kept",
    "got eyJhbGciOiJIUzI1.eyJzdWIi.S3CRET kept",
    *(f"got {shape}S3CRET{'x' * 40} kept" for shape in ("ghp_", "glpat-", "gAAAAA", "$6$", "hvs.")),
    f"got AQS3CRET{'x' * 30}== kept",
    *COMMANDS,
    *map(command, COMMANDS),
]


@pytest.mark.parametrize("text", SECRETS)
def test_a_credential_goes_and_its_surroundings_stay(text):
    line = values.remark(text)
    assert ("S3CRET" in line, "kept" in line) == (False, True), line
    assert "S3CRET" not in blanked(text)


@pytest.mark.parametrize(
    "text",
    [
        "invalid token: expired",
        "secret: not found",
        "line 4: OS_PASSWORD: unbound variable",
        "Access denied (using password: YES)",
        "Failed to validate token: token has expired",
        'Get "https://h/token": dial tcp: no such host',
        "argument --os-password: expected one argument",
        "Unexpected token: } at line 1",
        "curl --user-agent probe --cert-type PEM",
        "VM token: running on h1",
        "web-auth: disk full",
        "Secret not found: no secret with matching uuid",
        "password authentication failed for user admin",
        "Permission denied (publickey,password).",
        "--password is required",
        "tool --password-file /etc/pw --token --verbose",
        "the Bearer token has expired",
        "Basic authentication is off",
        "pass: 2 of 3, bypass=1, max_tokens=5, PWD=/root",
        "KeyError: 'cpu'; key=rack",
        "ssh -p 22 h1; scp -P 22 a h1:; mkdir -p /a",
        "ipmitool -p 623 -H bmc",
        "https://registry:5000/os@sha256:ab12",
        "https://h1/users/a@b.example",
        "http://[::1]:80/a@b",
        "rbd:pool/disk@monday",
        "<secret type='ceph' uuid='12'/>",
        "task-0123456789abcdef0123456789 on disk-0123456789abcdef0123456789",
        "-----BEGIN CERTIFICATE----- abc -----END CERTIFICATE-----",
    ],
)
def test_ordinary_words_stay(text):
    assert values.remark(text) == text


def test_a_credential_that_straddles_the_end_of_what_is_read_is_not_shown_in_part():
    text = f"token={'x' * (8 * values.MAX_REMARK - 27)} https://admin:S3CRET@h1"
    assert "S3CRET" not in values.remark(text)


@pytest.mark.parametrize(
    "piece",
    [
        *("a", " ", "\\", "-", "://a:", "a:", "token=(", "<token>", "eyJ", "cookie:a=", "curl "),
        *("secret,", "| token ", "'token=a "),
    ],
)
def test_long_repetitive_text_is_got_through(piece):
    """At a quadratic cost, this would outlast the suite's time limit."""
    assert blanked(piece * (60_000 // len(piece)) + "\ntoken=S3CRET").endswith("***")
