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
INSERT INTO "actions" VALUES(1,1,'poweroff','a','h1',NULL,'default',0,NULL,NULL,'applying',1798780742.0,1798780742.0,1798780742.0,1,1798780942.0,'',0,'','stop','','',0,'');
INSERT INTO "actions" VALUES(2,1,'poweroff','b','h1',NULL,'default',0,NULL,NULL,'applying',1798780742.0,1798780742.0,1798780742.0,1,1798780942.0,'',0,'','stop','','',0,'');
INSERT INTO "actions" VALUES(3,2,'migrate','c','h2','h1','default',0,NULL,NULL,'waiting',1798780742.0,1798780742.0,NULL,0,NULL,'',0,'','submit','{"cpu":1000}','',0,'');
INSERT INTO "actions" VALUES(4,3,'migrate','w','w2','w1','west',0,NULL,NULL,'waiting',1798780742.0,1798780742.0,NULL,0,NULL,'',0,'','submit','{"cpu":1000}','',0,'');
INSERT INTO "actions" VALUES(5,1,'resume','a','h1',NULL,'default',0,NULL,'[1]','waiting',1798780742.0,1798780742.0,NULL,0,NULL,'',0,'','start','','',0,'');
INSERT INTO "actions" VALUES(6,1,'deploy','flying','h2',NULL,'default',0,NULL,NULL,'applying',1798780744.0,1798780744.0,1798780744.0,1,1798780944.0,'',0,'','request','{"cpu":1000}','',0,'');
CREATE TABLE applications (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL,
    position INTEGER NOT NULL,
    added_at REAL NOT NULL,
    state TEXT NOT NULL,
    progress TEXT NOT NULL,
    placeholders TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "applications" VALUES('old','{"id":"old","user":null,"groups":[],"queue":"default","gang":null}',1,1798780742.0,'new','{"detail":"","deadline":null,"group":null,"tracked":false,"whole":true,"started":false,"removed":false,"gang_until":null,"replaced":0,"timed_out":0,"regrouped":false,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[]');
CREATE TABLE commands (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    arguments TEXT NOT NULL,
    queued_at REAL NOT NULL,
    answer TEXT
);
INSERT INTO "commands" VALUES(1,'release','{"vms":["k"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(2,'withdraw','{}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(3,'pause','{"cluster":"west"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(4,'resume','{"cluster":"west"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(5,'approve','{"plan":2}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(6,'cancel_plan','{"plan":3}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(7,'cancel','{"action":5}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(8,'abort','{"action":6}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(9,'resolve','{"action":2,"outcome":"done"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(10,'add_hosts','{"hosts":[{"id":"h8","resources":{"cpu":16,"memory":16384},"labels":{"rack":"r1"},"cluster":"default","overcommit":{},"occupied":{},"images":[],"max_images":3,"cells":[{"cpu":8.0,"memory":8192.0},{"cpu":8.0,"memory":8192.0}]}]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(11,'readmit','{"hosts":["h7"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(12,'cordon','{"host":"h3","others":["h4"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(13,'undrain','{"host":"h4"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(14,'drain','{"host":"h5"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(15,'fence','{"host":"h6"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(16,'decommission','{"host":"h6","fenced":false}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(17,'configure','{"queues":[{"name":"ci","guarantee":{},"maximum":{},"applications":0,"order":"fifo","by_priority":true,"priority":0,"priority_fence":false,"preempt_after":30,"preemption_fence":false}],"quotas":[{"user":"*","queue":"root","resources":{},"applications":0}]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(18,'remove_application','{"application":"old"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(19,'add_applications','{"applications":[{"id":"job","user":"ann","groups":[],"queue":"ci","gang":{"count":1,"resources":{"cpu":1},"task_groups":[],"timeout":900,"hard":false}}]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(20,'request','{"vms":[{"id":"job.0","resources":{"cpu":1},"priority":0,"prefers":[],"beside":[],"conflicts":[],"replaces":[],"groups":[],"soft":[],"movable":true,"application":"job","preempts":true,"preemptible":true,"on_lost":"restart","data":{"x":1}}]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(21,'adopt','{"host":"h2","vms":[],"described":[{"id":"found","resources":{"cpu":1},"priority":0,"prefers":[],"beside":[],"conflicts":[],"replaces":[],"groups":[],"soft":[],"movable":true,"preempts":true,"preemptible":true}]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(22,'release','{"vms":["d"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(23,'stop','{"vms":["e"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(24,'start','{"vms":["b"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(25,'reboot','{"vms":["f"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(26,'move','{"vm":"g","to":"h2"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(27,'resize','{"vm":"h","resources":{"cpu":2}}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(28,'set','{"vms":["i"],"changes":{"priority":5}}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(29,'retry','{"vms":["j"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(30,'prefetch','{"image":"debian","hosts":["h2"]}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(31,'apply','{"actions":[{"operation":"reboot","vm":"k","host":"h1","cluster":"default","priority":0,"after":[],"id":0}],"optimizes":null}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(32,'rebalance','{"cluster":"west"}',1798780744.0,NULL);
INSERT INTO "commands" VALUES(33,'perform','{"vms": ["j"], "operation": "snapshot", "data": {"name": "monday"}}',1.7987807432289083004e+09,NULL);
CREATE TABLE events (
    last_seq INTEGER PRIMARY KEY,
    first_seq INTEGER NOT NULL,
    time REAL NOT NULL,
    cells TEXT NOT NULL
);
INSERT INTO "events" VALUES(7,1,1798780742.0,'[["host","active","added","h1","added","",null],["host","active","added","h2","added","",null],["host","active","added","h3","added","",null],["host","active","added","h4","added","",null],["host","active","added","h5","added","",null],["host","active","added","h6","added","",null],["host","active","added","h7","added","",null]]');
INSERT INTO "events" VALUES(9,8,1798780742.0,'[["host","active","added","w1","added","",null],["host","active","added","w2","added","",null]]');
INSERT INTO "events" VALUES(10,10,1798780742.0,'[["host","decommissioned","decommission","h7","removed","",null]]');
INSERT INTO "events" VALUES(11,11,1798780742.0,'[["application","new","added","old",""]]');
INSERT INTO "events" VALUES(22,12,1798780742.0,'[["vm","running","adopt","a","h1",[["cpu",1000]],null,""],["vm","running","adopt","b","h1",[["cpu",1000]],null,""],["vm","running","adopt","c","h1",[["cpu",1000]],null,""],["vm","running","adopt","d","h1",[["cpu",1000]],null,""],["vm","running","adopt","e","h1",[["cpu",1000]],null,""],["vm","running","adopt","f","h1",[["cpu",1000]],null,""],["vm","running","adopt","g","h1",[["cpu",1000]],null,""],["vm","running","adopt","h","h1",[["cpu",1000]],null,""],["vm","running","adopt","i","h1",[["cpu",1000]],null,""],["vm","running","adopt","j","h1",[["cpu",1000]],null,""],["vm","running","adopt","k","h1",[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(23,23,1798780742.0,'[["vm","running","adopt","w","w1",[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(28,24,1798780742.0,'[["action","ready","stop",1,1,"poweroff","a","h1"],["action","ready","stop",2,1,"poweroff","b","h1"],["action","applying","stop",1,1,"poweroff","a","h1"],["action","applying","stop",2,1,"poweroff","b","h1"],["plan","applying","opened",1]]');
INSERT INTO "events" VALUES(30,29,1798780742.0,'[["action","waiting","submit",3,2,"migrate","c","h2","default","h1",[],0,null,null,""],["plan","proposed","opened",2]]');
INSERT INTO "events" VALUES(32,31,1798780742.0,'[["action","waiting","submit",4,3,"migrate","w","w2","west","w1",[],0,null,null,""],["plan","proposed","opened",3]]');
INSERT INTO "events" VALUES(33,33,1798780742.0,'[["action","waiting","start",5,1,"resume","a","h1","default",null,[1],0,null,null,""]]');
INSERT INTO "events" VALUES(34,34,1798780742.0,'[["vm","waiting","request","flying",null,[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(37,35,1798780744.0,'[["action","ready","request",6,1,"deploy","flying","h2"],["action","applying","request",6,1,"deploy","flying","h2"],["vm","starting","request","flying","h2",[["cpu",1000]],null,""]]');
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
INSERT INTO "hosts" VALUES('h1','default','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h2','default','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h3','default','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h4','default','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h5','default','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h6','default','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('w1','west','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('w2','west','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
CREATE TABLE owner (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    epoch INTEGER NOT NULL,
    process TEXT NOT NULL,
    seen_at REAL NOT NULL
);
INSERT INTO "owner" VALUES(1,1,'pid 100 on controller',1798780744.0);
CREATE TABLE plans (
    id INTEGER PRIMARY KEY,
    optimizes TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    ended_at REAL,
    tally TEXT NOT NULL
, approved_at REAL NOT NULL DEFAULT 0);
INSERT INTO "plans" VALUES(1,NULL,1798780742.0,NULL,NULL,'{"applying":3,"waiting":1}',0.0);
INSERT INTO "plans" VALUES(2,'default',1798780742.0,1798787942.0,NULL,'{"waiting":1}',0.0);
INSERT INTO "plans" VALUES(3,'west',1798780742.0,1798787942.0,NULL,'{"waiting":1}',0.0);
CREATE TABLE retired_hosts (
    id TEXT PRIMARY KEY,
    retired_at REAL NOT NULL
) WITHOUT ROWID;
INSERT INTO "retired_hosts" VALUES('h7',1798780742.0);
CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "settings" VALUES('abandoned','[]');
INSERT INTO "settings" VALUES('alerts','{}');
INSERT INTO "settings" VALUES('decommissioned','1');
INSERT INTO "settings" VALUES('events','["4ef98bc5cc304ec8",0]');
INSERT INTO "settings" VALUES('next_action','7');
INSERT INTO "settings" VALUES('next_plan','4');
INSERT INTO "settings" VALUES('paused','false');
INSERT INTO "settings" VALUES('paused_clusters','[]');
INSERT INTO "settings" VALUES('settings','{"limits":{"per_host":2,"per_cluster":20,"hosts":{"h1":4},"clusters":{"west":null},"migrations_in":1,"migrations_out":1,"operations":{"fence":1,"prefetch":1},"timeout":200,"timeouts":{"migrate":900},"max_duration":3600,"patience":30,"manual":["default","west"],"approval_timeout":7200,"probe_interval":1,"probe_timeout":10,"history":1000,"events":300000,"backlog":1000},"window":{"count":7,"age":1,"retry":30},"tuning":{"attempts":4,"strikes":3,"rest":60,"reserve_after":5,"reserve_for":300,"reserve_share":0.2,"tolerance":0.2,"stuck_after":20,"warm_queue":6},"policy":"pack","filtered":true,"rebalancing":{"mode":"recommend","interval":900,"goal":"spread","tolerance":0.2,"load":"usage","weights":{"cpu":1},"budget":5,"cooldown":60},"driver":{"operations":["deploy","fence","migrate","poweroff","prefetch","reboot","resize","resume","snapshot","terminate"],"probes":true,"aborts":true,"no_fence":"","no_early_resize":"","no_set":"","abortable":null,"fenceable":null},"headroom":1,"fence_after":null}');
INSERT INTO "settings" VALUES('tenancy','null');
INSERT INTO "settings" VALUES('why_paused','""');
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
INSERT INTO "vms" VALUES('a','{"cpu":1}',0,NULL,'running','h1',1798780742.0,1,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('b','{"cpu":1}',0,NULL,'running','h1',1798780742.0,2,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('c','{"cpu":1}',0,NULL,'running','h1',1798780742.0,3,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('d','{"cpu":1}',0,NULL,'running','h1',1798780742.0,4,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('e','{"cpu":1}',0,NULL,'running','h1',1798780742.0,5,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('f','{"cpu":1}',0,NULL,'running','h1',1798780742.0,6,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('flying','{"cpu":1}',0,NULL,'starting','h2',1798780742.0,13,0,0,NULL,0.0,'','','{"pin":"h2"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780744.0,'request',NULL,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('g','{"cpu":1}',0,NULL,'running','h1',1798780742.0,7,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('h','{"cpu":1}',0,NULL,'running','h1',1798780742.0,8,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('i','{"cpu":1}',0,NULL,'running','h1',1798780742.0,9,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('j','{"cpu":1}',0,NULL,'running','h1',1798780742.0,10,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('k','{"cpu":1}',0,NULL,'running','h1',1798780742.0,11,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('w','{"cpu":1}',0,NULL,'running','w1',1798780742.0,12,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780742.0,'adopt',1798780742.0,'release','',0,'',0.0,'','',0.0,'','');
CREATE UNIQUE INDEX one_action_in_flight_per_vm ON actions (vm)
    WHERE (state = 'applying' OR state = 'timeout') AND vm <> '';
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('commands',33);
COMMIT;
