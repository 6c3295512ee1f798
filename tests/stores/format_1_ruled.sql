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
INSERT INTO "actions" VALUES(1,1,'deploy','ci.0','h2',NULL,'default',0,NULL,NULL,'applying',1000.0,1000.0,1000.0,1,1300.0,'',0);
CREATE TABLE applications (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL,
    position INTEGER NOT NULL,
    added_at REAL NOT NULL,
    state TEXT NOT NULL,
    progress TEXT NOT NULL,
    placeholders TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "applications" VALUES('ci','{"id":"ci","user":"u1","groups":["dev"],"queue":"teams.a","gang":{"count":0,"resources":{},"task_groups":[{"name":"w","count":2,"resources":{"cpu":2},"cluster":null,"requires":null,"per_host":1}],"timeout":600,"hard":true}}',1,1000.0,'running','{"detail":"","deadline":null,"group":"dev","tracked":true,"whole":true,"started":false,"removed":false,"gang_until":1600,"replaced":0,"timed_out":0}','[[0,["w","h2","ci.0",[["cpu",1000]],true]],[1,["w","h3",null,[],false]]]');
CREATE TABLE commands (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    arguments TEXT NOT NULL,
    queued_at REAL NOT NULL,
    answer TEXT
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
);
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
INSERT INTO "hosts" VALUES('h1','default','{"cpu":4}','{"cpu":2}','{"rack":"h1"}','{"cpu":0.5}','["os"]','{"hold":"being drained","evacuees":1}');
INSERT INTO "hosts" VALUES('h2','default','{"cpu":4}','{"cpu":2}','{"rack":"h2"}','{"cpu":0.5}','["os"]','{}');
INSERT INTO "hosts" VALUES('h3','default','{"cpu":4}','{"cpu":2}','{"rack":"h3"}','{"cpu":0.5}','["os"]','{}');
CREATE TABLE owner (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    epoch INTEGER NOT NULL,
    process TEXT NOT NULL,
    seen_at REAL NOT NULL
);
INSERT INTO "owner" VALUES(1,1,'pid 100 on controller',1000.0);
CREATE TABLE plans (
    id INTEGER PRIMARY KEY,
    optimizes TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    ended_at REAL,
    tally TEXT NOT NULL
);
INSERT INTO "plans" VALUES(1,NULL,1000.0,NULL,NULL,'{"applying":1}');
CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "settings" VALUES('alerts','{}');
INSERT INTO "settings" VALUES('decommissioned','0');
INSERT INTO "settings" VALUES('next_action','2');
INSERT INTO "settings" VALUES('next_plan','2');
INSERT INTO "settings" VALUES('paused','false');
INSERT INTO "settings" VALUES('paused_clusters','[]');
INSERT INTO "settings" VALUES('settings','{"limits":{"per_host":1,"per_cluster":30,"hosts":{},"clusters":{},"migrations_in":null,"migrations_out":null,"timeout":300,"timeouts":{},"patience":60,"manual":[],"approval_timeout":3600,"probe_interval":0,"probe_timeout":30,"history":100000,"backlog":500000},"window":{"count":100,"age":0,"retry":60},"tuning":{"attempts":8,"strikes":3,"rest":60,"reserve_after":2,"reserve_for":300,"tolerance":0.1,"stuck_after":10,"warm_queue":12},"policy":"spread","filtered":false,"rebalancing":{"mode":"manual","interval":300,"goal":null,"tolerance":0.1,"load":"allocation","weights":null,"budget":null,"cooldown":null}}');
INSERT INTO "settings" VALUES('tenancy','{"queues":[{"name":"teams.a","guarantee":{"cpu":2},"maximum":{"cpu":6},"applications":0,"order":"fifo","by_priority":true,"priority":0,"priority_fence":false,"preempt":true,"preempt_after":30,"preemption_fence":false}],"quotas":[{"user":"*","group":null,"queue":"root","resources":{},"applications":2},{"user":null,"group":"dev","queue":"root","resources":{"cpu":5},"applications":0}]}');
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
INSERT INTO "vms" VALUES('big','{"cpu":7}',0,NULL,'waiting',NULL,1000.0,2,0,0,NULL,0.0,'','','{"pin":"h2"}','','h2',1300.0,0,NULL,'',0);
INSERT INTO "vms" VALUES('ci.0','{"cpu":1}',0,NULL,'starting','h2',1000.0,3,0,0,NULL,0.0,'','','{"application":"ci","task_group":"w"}','place',NULL,0.0,0,NULL,'',0);
INSERT INTO "vms" VALUES('pinned','{"cpu":4}',0,NULL,'running','h1',1000.0,1,0,0,NULL,0.0,'','','{"pin":"h1","hosts":["h1","h2"],"requires":{"rack":["h9"]},"requirement":"MAX_CPU > 1","rank":"- RUNNING_VMS","conflicts":["x.*"],"replaces":["y.*"],"groups":[{"name":"g","keep":"apart","by":"rack","limit":1,"domain":"a","hard":true},{"name":"t","keep":"together","by":null,"limit":1,"domain":null,"hard":false}],"soft":["requires"],"image":"os","movable":false,"preemptible":false}','',NULL,0.0,0,NULL,'it requires the label rack=h9 (soft)',0);
CREATE UNIQUE INDEX one_action_in_flight_per_vm ON actions (vm)
    WHERE state = 'applying' OR state = 'timeout';
DELETE FROM "sqlite_sequence";
COMMIT;
