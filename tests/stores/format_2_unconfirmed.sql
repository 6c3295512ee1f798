PRAGMA application_id = 1447907404;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE actions (
    id INTEGER PRIMARY KEY,
    plan INTEGER NOT NULL,
    operation TEXT NOT NULL,
    vm TEXT NOT NULL,
    host TEXT NOT NULL,
    source TEXT,
    cluster TEXT NOT NULL,
    priority INTEGER NOT NULL,
    name TEXT,
    follows TEXT,
    state TEXT NOT NULL,
    submitted_at REAL NOT NULL,
    changed_at REAL NOT NULL,
    sent_at REAL,
    sends INTEGER NOT NULL,
    deadline REAL,
    detail TEXT NOT NULL,
    keeps INTEGER NOT NULL
, data TEXT NOT NULL DEFAULT '', cause TEXT, claim TEXT NOT NULL DEFAULT '', image TEXT NOT NULL DEFAULT '', aborting INTEGER NOT NULL DEFAULT 0, progress TEXT NOT NULL DEFAULT '');
INSERT INTO "actions" VALUES(1,1,'terminate','old','h1',NULL,'default',0,NULL,NULL,'ready',1.79879609500388813018e+09,1.79879609500388813018e+09,NULL,0,NULL,'',0,'','release','','',0,'');
CREATE TABLE applications (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL,
    position INTEGER NOT NULL,
    added_at REAL NOT NULL,
    state TEXT NOT NULL,
    progress TEXT NOT NULL,
    placeholders TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE commands (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    arguments TEXT NOT NULL,
    queued_at REAL NOT NULL,
    answer TEXT
);
CREATE TABLE events (
    last_seq INTEGER PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    time REAL NOT NULL,
    cells TEXT NOT NULL
);
CREATE TABLE history (
    entry INTEGER PRIMARY KEY,
    id INTEGER NOT NULL,
    plan INTEGER NOT NULL,
    operation TEXT NOT NULL,
    vm TEXT NOT NULL,
    host TEXT NOT NULL,
    source TEXT,
    cluster TEXT NOT NULL,
    priority INTEGER NOT NULL,
    name TEXT,
    follows TEXT,
    state TEXT NOT NULL,
    submitted_at REAL NOT NULL,
    changed_at REAL NOT NULL,
    sent_at REAL,
    sends INTEGER NOT NULL,
    deadline REAL,
    detail TEXT NOT NULL
, cause TEXT, image TEXT NOT NULL DEFAULT '', aborting INTEGER NOT NULL DEFAULT 0);
CREATE TABLE hosts (
    id TEXT PRIMARY KEY,
    cluster TEXT NOT NULL,
    resources TEXT NOT NULL,
    overcommit TEXT NOT NULL,
    labels TEXT NOT NULL,
    occupied TEXT NOT NULL,
    images TEXT NOT NULL,
    standing TEXT NOT NULL
, max_images INTEGER, cells TEXT NOT NULL DEFAULT '[]', devices TEXT NOT NULL DEFAULT 'null') WITHOUT ROWID;
INSERT INTO "hosts" VALUES('h1','default','{"cpu":4}','{}','{}','{}','[]','{}',NULL,'[]','null');
CREATE TABLE owner (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    epoch INTEGER NOT NULL,
    process TEXT NOT NULL,
    seen_at REAL NOT NULL
);
INSERT INTO "owner" VALUES(1,1000160,'pid 100 on controller',1.79879609527872943875e+09);
CREATE TABLE plans (
    id INTEGER PRIMARY KEY,
    optimizes TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    ended_at REAL,
    tally TEXT NOT NULL
, approved_at REAL NOT NULL DEFAULT 0);
INSERT INTO "plans" VALUES(1,NULL,1.79879609500388813018e+09,NULL,NULL,'{"ready":1}',0.0);
CREATE TABLE retired_hosts (
    id TEXT PRIMARY KEY,
    retired_at REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "settings" VALUES('abandoned','[]');
INSERT INTO "settings" VALUES('alerts','{}');
INSERT INTO "settings" VALUES('clock','{"time":1798796095.2791858,"clocks":{"uptime of-another-boot":28389.435990979,"wall":1798796095.2791915}}');
INSERT INTO "settings" VALUES('decommissioned','0');
INSERT INTO "settings" VALUES('events','["102e2a105087454b",100017104]');
INSERT INTO "settings" VALUES('next_action','1000173');
INSERT INTO "settings" VALUES('next_plan','1000173');
INSERT INTO "settings" VALUES('paused','true');
INSERT INTO "settings" VALUES('paused_clusters','[]');
INSERT INTO "settings" VALUES('restored_below','2');
INSERT INTO "settings" VALUES('restored_releases','["old"]');
INSERT INTO "settings" VALUES('settings','{"limits":{"per_host":1,"per_cluster":30,"hosts":{},"clusters":{},"migrations_in":null,"migrations_out":null,"operations":{"fence":1,"prefetch":1},"timeout":300,"timeouts":{},"max_duration":3600,"patience":60,"manual":[],"approval_timeout":3600,"probe_interval":0,"probe_timeout":30,"history":100000,"events":300000,"backlog":500000},"window":{"count":100,"age":0,"retry":60},"tuning":{"attempts":8,"strikes":3,"rest":60,"reserve_after":2,"reserve_for":300,"reserve_share":0.1,"tolerance":0.1,"stuck_after":10,"warm_queue":12},"policy":"spread","filtered":false,"rebalancing":{"mode":"manual","interval":300,"goal":null,"tolerance":0.1,"load":"allocation","weights":null,"budget":null,"cooldown":null},"driver":{"operations":["deploy","migrate","poweroff","reboot","resize","resume","terminate"],"probes":true,"aborts":false,"no_fence":"","no_early_resize":"","no_set":"","abortable":null,"fenceable":null},"headroom":0,"fence_after":null}');
INSERT INTO "settings" VALUES('tenancy','null');
INSERT INTO "settings" VALUES('why_paused','"the database was restored from an earlier state; compare it with the hosts, then run `vmplan resume`"');
CREATE TABLE vm_data (
    id TEXT PRIMARY KEY,
    data TEXT,
    facts TEXT,
    facts_at REAL NOT NULL
);
CREATE TABLE vms (
    id TEXT PRIMARY KEY,
    resources TEXT NOT NULL,
    priority INTEGER NOT NULL,
    cluster TEXT,
    state TEXT NOT NULL,
    host TEXT,
    requested_at REAL NOT NULL,
    position INTEGER NOT NULL,
    released INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    failed_on TEXT,
    retry_at REAL NOT NULL,
    detail TEXT NOT NULL,
    veto TEXT NOT NULL,
    options TEXT,
    errand TEXT NOT NULL,
    reserved TEXT,
    reserved_until REAL NOT NULL,
    lapses INTEGER NOT NULL,
    moved_at REAL,
    breach TEXT NOT NULL,
    preempted INTEGER NOT NULL
, last_cluster TEXT, seen_at REAL NOT NULL DEFAULT 0, missing_at REAL, refused_at REAL, changed_at REAL NOT NULL DEFAULT 0, reason TEXT NOT NULL DEFAULT '', started_at REAL, release_reason TEXT NOT NULL DEFAULT 'release', resizing TEXT NOT NULL DEFAULT '', resized INTEGER NOT NULL DEFAULT 0, reserved_limit TEXT NOT NULL DEFAULT '', reserved_lack REAL NOT NULL DEFAULT 0, parts TEXT NOT NULL DEFAULT '', guessed TEXT NOT NULL DEFAULT '', retried_at REAL NOT NULL DEFAULT 0, why_paused TEXT NOT NULL DEFAULT '', dismissed TEXT NOT NULL DEFAULT '') WITHOUT ROWID;
INSERT INTO "vms" VALUES('old','{"cpu":1}',0,NULL,'running','h1',1.79879609498023390777e+09,1,1,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1.79879609498023390777e+09,'adopt',1.79879609498023390777e+09,'release','',0,'',0.0,'','',0.0,'','');
CREATE UNIQUE INDEX one_action_in_flight_per_vm ON actions (vm)
    WHERE (state = 'applying' OR state = 'timeout') AND vm <> '';
DELETE FROM "sqlite_sequence";
COMMIT;
