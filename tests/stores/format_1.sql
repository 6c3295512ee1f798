PRAGMA application_id = 1447907404;
PRAGMA user_version = 1;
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
);
INSERT INTO "actions" VALUES(1,1,'migrate','db','w2','w1','west',0,NULL,NULL,'waiting',1.79821786026598453523e+09,1.79821786026598453523e+09,NULL,0,NULL,'',0);
INSERT INTO "actions" VALUES(2,2,'terminate','slow','h1',NULL,'default',0,NULL,NULL,'applying',1.79821786026801609995e+09,1.79821786026801609995e+09,1.79821786026801609995e+09,1,1.7982181602680160999e+09,'',0);
INSERT INTO "actions" VALUES(3,2,'terminate','next','h1',NULL,'default',0,NULL,NULL,'ready',1.79821786026801609995e+09,1.79821786026801609995e+09,NULL,0,NULL,'',0);
INSERT INTO "actions" VALUES(5,2,'poweroff','lost','h3',NULL,'default',0,NULL,NULL,'timeout',1.79821786026801609995e+09,1.79821795027482986446e+09,1.79821786026801609995e+09,1,NULL,'no result by its deadline',0);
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
INSERT INTO "commands" VALUES(1,'pause','{}',1.79821795041598606109e+09,'{"ok":true,"message":"dispatch is paused in cluster west; actions in flight go on"}');
INSERT INTO "commands" VALUES(2,'cancel','{"action":3}',1.79821795050398063661e+09,NULL);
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
);
INSERT INTO "history" VALUES(1,4,2,'terminate','bad','h2',NULL,'default',0,NULL,NULL,'error',1.79821786026801609995e+09,1.79821786027252435687e+09,1.79821786026801609995e+09,1,NULL,'disk is [bold]corrupt');
INSERT INTO "history" VALUES(2,5,2,'poweroff','lost','h3',NULL,'default',0,NULL,NULL,'timeout',1.79821786026801609995e+09,1.79821795027482986446e+09,1.79821786026801609995e+09,1,NULL,'no result by its deadline');
CREATE TABLE hosts (
    id TEXT PRIMARY KEY,
    cluster TEXT NOT NULL,
    resources TEXT NOT NULL,
    overcommit TEXT NOT NULL,
    labels TEXT NOT NULL,
    occupied TEXT NOT NULL,
    images TEXT NOT NULL,
    standing TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "hosts" VALUES('h1','default','{"cpu":8}','{}','{}','{}','[]','{}');
INSERT INTO "hosts" VALUES('h2','default','{"cpu":8}','{}','{}','{}','[]','{}');
INSERT INTO "hosts" VALUES('h3','default','{"cpu":8}','{}','{}','{}','[]','{}');
INSERT INTO "hosts" VALUES('w1','west','{"cpu":8}','{}','{}','{}','[]','{}');
INSERT INTO "hosts" VALUES('w2','west','{"cpu":8}','{}','{}','{}','[]','{}');
CREATE TABLE owner (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    epoch INTEGER NOT NULL,
    process TEXT NOT NULL,
    seen_at REAL NOT NULL
);
INSERT INTO "owner" VALUES(1,1,'pid 100 on controller',1.7982179504327812195e+09);
CREATE TABLE plans (
    id INTEGER PRIMARY KEY,
    optimizes TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    ended_at REAL,
    tally TEXT NOT NULL
);
INSERT INTO "plans" VALUES(1,'west',1.79821786026598453523e+09,1.79822146026598453523e+09,NULL,'{"waiting":1}');
INSERT INTO "plans" VALUES(2,NULL,1.79821786026801609995e+09,NULL,NULL,'{"ready":1,"applying":1,"error":1,"timeout":1}');
CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "settings" VALUES('alerts','{}');
INSERT INTO "settings" VALUES('decommissioned','0');
INSERT INTO "settings" VALUES('next_action','6');
INSERT INTO "settings" VALUES('next_plan','3');
INSERT INTO "settings" VALUES('paused','false');
INSERT INTO "settings" VALUES('paused_clusters','["west"]');
INSERT INTO "settings" VALUES('settings','{"limits":{"per_host":1,"per_cluster":30,"hosts":{},"clusters":{},"migrations_in":null,"migrations_out":null,"timeout":300,"timeouts":{"poweroff":80},"patience":60,"manual":["west"],"approval_timeout":3600,"probe_interval":0,"probe_timeout":30,"history":100000,"backlog":500000},"window":{"count":100,"age":0,"retry":60},"tuning":{"attempts":8,"strikes":3,"rest":60,"reserve_after":2,"reserve_for":300,"tolerance":0.1,"stuck_after":10,"warm_queue":12},"policy":"spread","filtered":false,"rebalancing":{"mode":"manual","interval":300,"goal":null,"tolerance":0.1,"load":"allocation","weights":null,"budget":null,"cooldown":null}}');
INSERT INTO "settings" VALUES('tenancy','null');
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
) WITHOUT ROWID;
INSERT INTO "vms" VALUES('bad','{"cpu":1}',0,NULL,'running','h2',1.79821786026226234441e+09,4,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0);
INSERT INTO "vms" VALUES('db','{"cpu":1}',0,NULL,'running','w1',1.79821786025736188893e+09,1,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0);
INSERT INTO "vms" VALUES('huge','{"cpu":10}',0,NULL,'waiting',NULL,1.79821786026452541348e+09,6,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0);
INSERT INTO "vms" VALUES('lost','{"cpu":1}',0,NULL,'running','h3',1.79821786026334619517e+09,5,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0);
INSERT INTO "vms" VALUES('next','{"cpu":1}',0,NULL,'running','h1',1.79821786026007533068e+09,3,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0);
INSERT INTO "vms" VALUES('slow','{"cpu":1}',0,NULL,'running','h1',1.79821786025891852374e+09,2,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0);
CREATE UNIQUE INDEX one_action_in_flight_per_vm ON actions (vm)
    WHERE state = 'applying' OR state = 'timeout';
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('commands',2);
COMMIT;
