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
INSERT INTO "actions" VALUES(5,3,'terminate','leaving.0','h1',NULL,'default',0,NULL,NULL,'applying',1798780849.0,1798780849.0,1798780849.0,1,1798781149.0,'',0,'','release','','',0,'');
CREATE TABLE applications (
    id TEXT PRIMARY KEY,
    description TEXT NOT NULL,
    position INTEGER NOT NULL,
    added_at REAL NOT NULL,
    state TEXT NOT NULL,
    progress TEXT NOT NULL,
    placeholders TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "applications" VALUES('a','{"id":"a","user":"ann","groups":["dev"],"queue":"small","gang":null}',1,1798780741.0,'running','{"detail":"","deadline":null,"group":"dev","tracked":true,"whole":true,"started":true,"removed":false,"gang_until":null,"replaced":0,"timed_out":0,"regrouped":false,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[]');
INSERT INTO "applications" VALUES('b','{"id":"b","user":"ann","groups":["dev"],"queue":"tight","gang":null}',2,1798780741.0,'running','{"detail":"","deadline":null,"group":"dev","tracked":true,"whole":true,"started":true,"removed":false,"gang_until":null,"replaced":0,"timed_out":0,"regrouped":false,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[]');
INSERT INTO "applications" VALUES('crowd','{"id":"crowd","user":"ann","groups":["dev"],"queue":"tight","gang":{"count":0,"resources":{},"cells":null,"task_groups":[{"name":"w","count":2,"resources":{"cpu":2},"cluster":"default","requires":null,"per_host":null,"cells":null}],"timeout":900,"hard":false}}',8,1798780741.0,'accepted','{"detail":"","deadline":null,"group":"dev","tracked":false,"whole":false,"started":false,"removed":false,"gang_until":1798781641.0,"replaced":0,"timed_out":0,"regrouped":false,"reserved_limit":"queue tight","reserved_until":1798780949.0,"reserved_lack":0.5,"lapses":1}','[[0,["w",null,null,[],false,null,[],[]]],[1,["w",null,null,[],false,null,[],[]]]]');
INSERT INTO "applications" VALUES('hopeless','{"id":"hopeless","user":"ann","groups":["dev"],"queue":"open","gang":{"count":0,"resources":{},"cells":null,"task_groups":[{"name":"w","count":2,"resources":{"cpu":3},"cluster":"doomed","requires":null,"per_host":null,"cells":null}],"timeout":10,"hard":true}}',5,1798780741.0,'failed','{"detail":"its gang held room for 0 of 2 after 10s","deadline":1799039994.0,"group":"dev","tracked":false,"whole":true,"started":false,"removed":false,"gang_until":null,"replaced":0,"timed_out":2,"regrouped":false,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[]');
INSERT INTO "applications" VALUES('idle','{"id":"idle","user":"ann","groups":["dev"],"queue":"open","gang":{"count":2,"resources":{"cpu":2,"memory":1024},"cells":1,"task_groups":[],"timeout":900,"hard":false}}',6,1798780741.0,'running','{"detail":"","deadline":null,"group":"dev","tracked":true,"whole":true,"started":false,"removed":false,"gang_until":1798781641.0,"replaced":0,"timed_out":0,"regrouped":false,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[[0,["members","numa",null,[],false,null,[],[["cpu\tcell 0",2000],["memory\tcell 0",1024000]]]],[1,["members","numa",null,[],false,null,[],[["cpu\tcell 1",2000],["memory\tcell 1",1024000]]]]]');
INSERT INTO "applications" VALUES('large','{"id":"large","user":"ann","groups":["dev"],"queue":"small","gang":null}',7,1798780741.0,'accepted','{"detail":"","deadline":null,"group":"dev","tracked":false,"whole":true,"started":false,"removed":false,"gang_until":null,"replaced":0,"timed_out":0,"regrouped":false,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[]');
INSERT INTO "applications" VALUES('leaving','{"id":"leaving","user":"ann","groups":["dev"],"queue":"open","gang":null}',3,1798780741.0,'running','{"detail":"","deadline":null,"group":"dev","tracked":true,"whole":true,"started":true,"removed":true,"gang_until":null,"replaced":0,"timed_out":0,"regrouped":false,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[]');
INSERT INTO "applications" VALUES('split','{"id":"split","user":"ann","groups":["dev"],"queue":"open","gang":{"count":0,"resources":{},"cells":null,"task_groups":[{"name":"w","count":2,"resources":{"cpu":1},"cluster":"doomed","requires":null,"per_host":null,"cells":null}],"timeout":900,"hard":false}}',4,1798780741.0,'running','{"detail":"","deadline":null,"group":"dev","tracked":true,"whole":false,"started":false,"removed":false,"gang_until":1798781749.0,"replaced":2,"timed_out":0,"regrouped":true,"reserved_limit":"","reserved_until":0,"reserved_lack":0,"lapses":0}','[[0,["w",null,null,[],false,null,[],[]]],[1,["w",null,null,[],false,null,[],[]]]]');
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
INSERT INTO "events" VALUES(1,1,1798780741.0,'[["host","active","added","h1","added","",null]]');
INSERT INTO "events" VALUES(3,2,1798780741.0,'[["host","active","added","full","added","",null],["host","active","added","doomed","added","",null]]');
INSERT INTO "events" VALUES(4,4,1798780741.0,'[["host","active","added","numa","added","",null]]');
INSERT INTO "events" VALUES(5,5,1798780741.0,'[["vm","running","adopt","filler","full",[["cpu",3000]],null,""]]');
INSERT INTO "events" VALUES(6,6,1798780741.0,'[["application","new","added","a",""]]');
INSERT INTO "events" VALUES(11,7,1798780741.0,'[["vm","running","adopt","a.0","h1",[["cpu",1000]],"a",""],["vm","running","adopt","a.1","h1",[["cpu",1000]],"a",""],["vm","running","adopt","a.2","h1",[["cpu",1000]],"a",""],["application","accepted","request","a",""],["application","running","active","a",""]]');
INSERT INTO "events" VALUES(12,12,1798780741.0,'[["application","new","added","b",""]]');
INSERT INTO "events" VALUES(17,13,1798780741.0,'[["vm","running","adopt","b.0","h1",[["cpu",1000]],"b",""],["vm","running","adopt","b.1","h1",[["cpu",1000]],"b",""],["vm","running","adopt","b.2","h1",[["cpu",1000]],"b",""],["application","accepted","request","b",""],["application","running","active","b",""]]');
INSERT INTO "events" VALUES(18,18,1798780741.0,'[["application","new","added","leaving",""]]');
INSERT INTO "events" VALUES(21,19,1798780741.0,'[["vm","running","adopt","leaving.0","h1",[["cpu",1000]],"leaving",""],["application","accepted","request","leaving",""],["application","running","active","leaving",""]]');
INSERT INTO "events" VALUES(23,22,1798780741.0,'[["application","new","added","split",""],["application","accepted","request","split",""]]');
INSERT INTO "events" VALUES(25,24,1798780741.0,'[["vm","waiting","request","split.0",null,[["cpu",1000]],"split",""],["vm","waiting","request","split.1",null,[["cpu",1000]],"split",""]]');
INSERT INTO "events" VALUES(27,26,1798780741.0,'[["application","new","added","hopeless",""],["application","accepted","request","hopeless",""]]');
INSERT INTO "events" VALUES(30,28,1798780741.0,'[["application","running","active","split",""],["application","new","added","idle",""],["application","accepted","request","idle",""]]');
INSERT INTO "events" VALUES(31,31,1798780741.0,'[["application","new","added","large",""]]');
INSERT INTO "events" VALUES(33,32,1798780741.0,'[["vm","waiting","request","large.0",null,[["cpu",3000]],"large",""],["application","accepted","request","large",""]]');
INSERT INTO "events" VALUES(43,34,1798780741.0,'[["action","ready","request",1,1,"deploy","split.0","doomed","doomed",null,[],0,null,null,""],["action","ready","request",2,1,"deploy","split.1","doomed","doomed",null,[],0,null,null,""],["action","applying","request",1,1,"deploy","split.0","doomed","doomed",null,[],0,null,null,""],["action","applying","request",2,1,"deploy","split.1","doomed","doomed",null,[],0,null,null,""],["vm","starting","request","split.0","doomed",[["cpu",1000]],"split",""],["vm","starting","request","split.1","doomed",[["cpu",1000]],"split",""],["plan","applying","opened",1],["application","running","active","idle",""],["application","new","added","crowd",""],["application","accepted","request","crowd",""]]');
INSERT INTO "events" VALUES(50,44,1798780741.0,'[["action","done","request",1,1,"deploy","split.0","doomed","doomed",null,[],0,null,null,""],["action","done","request",2,1,"deploy","split.1","doomed","doomed",null,[],0,null,null,""],["vm","waiting","request","crowd.0",null,[["cpu",2000]],"crowd",""],["vm","waiting","request","crowd.1",null,[["cpu",2000]],"crowd",""],["vm","running","request","split.0","doomed",[["cpu",1000]],"split",""],["vm","running","request","split.1","doomed",[["cpu",1000]],"split",""],["plan","done","ended",1]]');
INSERT INTO "events" VALUES(51,51,1798780741.0,'[["vm","waiting","request","big",null,[["cpu",4000]],null,""]]');
INSERT INTO "events" VALUES(52,52,1798780741.0,'[["host","active","reserved","full","reserved","","big"]]');
INSERT INTO "events" VALUES(57,53,1798780744.0,'[["action","ready","release",3,2,"terminate","a.0","h1"],["action","ready","release",4,2,"terminate","b.0","h1"],["action","applying","release",3,2,"terminate","a.0","h1"],["action","applying","release",4,2,"terminate","b.0","h1"],["plan","applying","opened",2]]');
INSERT INTO "events" VALUES(64,58,1798780794.0,'[["action","done","release",3,2,"terminate","a.0","h1"],["action","done","release",4,2,"terminate","b.0","h1"],["vm","gone","release","a.0","h1",[["cpu",1000]],"a",""],["vm","gone","release","b.0","h1",[["cpu",1000]],"b",""],["plan","done","ended",2],["application","failing","timeout","hopeless","its gang held room for 0 of 2 after 10s"],["application","failed","timeout","hopeless","its gang held room for 0 of 2 after 10s"]]');
INSERT INTO "events" VALUES(65,65,1798780849.0,'[["host","active","unreserved","full","unreserved","","big"]]');
INSERT INTO "events" VALUES(68,66,1798780849.0,'[["host","draining","fence","doomed","schedulability","fenced",null],["vm","waiting","lost","split.0",null,[["cpu",1000]],"split","it was running on doomed, which was fenced"],["vm","waiting","lost","split.1",null,[["cpu",1000]],"split","it was running on doomed, which was fenced"]]');
INSERT INTO "events" VALUES(71,69,1798780849.0,'[["action","ready","release",5,3,"terminate","leaving.0","h1"],["action","applying","release",5,3,"terminate","leaving.0","h1"],["plan","applying","opened",3]]');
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
INSERT INTO "history" VALUES(1,1,1,'deploy','split.0','doomed',NULL,'doomed',0,NULL,NULL,'done',1798780741.0,1798780741.0,1798780741.0,1,NULL,'','request','',0);
INSERT INTO "history" VALUES(2,2,1,'deploy','split.1','doomed',NULL,'doomed',0,NULL,NULL,'done',1798780741.0,1798780741.0,1798780741.0,1,NULL,'','request','',0);
INSERT INTO "history" VALUES(3,3,2,'terminate','a.0','h1',NULL,'default',0,NULL,NULL,'done',1798780744.0,1798780794.0,1798780744.0,1,NULL,'','release','',0);
INSERT INTO "history" VALUES(4,4,2,'terminate','b.0','h1',NULL,'default',0,NULL,NULL,'done',1798780744.0,1798780794.0,1798780744.0,1,NULL,'','release','',0);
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
INSERT INTO "hosts" VALUES('doomed','doomed','{"cpu":4}','{}','{}','{}','[]','{"hold":"fenced","fenced_at":1798780849.0}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('full','full','{"cpu":4}','{}','{}','{}','[]','{"unreserved_until":1798780949.0}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h1','default','{"cpu":32}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('numa','numa','{"cpu":16,"memory":16384}','{}','{}','{}','[]','{}',NULL,'[{"cpu":8,"memory":8192},{"cpu":8,"memory":8192}]','null');
CREATE TABLE owner (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    epoch INTEGER NOT NULL,
    process TEXT NOT NULL,
    seen_at REAL NOT NULL
);
INSERT INTO "owner" VALUES(1,1,'pid 100 on controller',1798780849.0);
CREATE TABLE plans (
    id INTEGER PRIMARY KEY,
    optimizes TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    ended_at REAL,
    tally TEXT NOT NULL
, approved_at REAL NOT NULL DEFAULT 0);
INSERT INTO "plans" VALUES(1,NULL,1798780741.0,NULL,1798780741.0,'{"done":2}',0.0);
INSERT INTO "plans" VALUES(2,NULL,1798780744.0,NULL,1798780794.0,'{"done":2}',0.0);
INSERT INTO "plans" VALUES(3,NULL,1798780849.0,NULL,NULL,'{"applying":1}',0.0);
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
INSERT INTO "settings" VALUES('decommissioned','0');
INSERT INTO "settings" VALUES('durations','{"boot":0.0}');
INSERT INTO "settings" VALUES('events','["804b5bfc2468497a",0]');
INSERT INTO "settings" VALUES('next_action','6');
INSERT INTO "settings" VALUES('next_plan','4');
INSERT INTO "settings" VALUES('paused','false');
INSERT INTO "settings" VALUES('paused_clusters','[]');
INSERT INTO "settings" VALUES('settings','{"limits":{"per_host":4,"per_cluster":30,"hosts":{},"clusters":{},"migrations_in":null,"migrations_out":null,"operations":{"fence":1,"prefetch":1},"timeout":300,"timeouts":{},"max_duration":3600,"patience":60,"manual":[],"approval_timeout":3600,"probe_interval":0,"probe_timeout":30,"history":100000,"events":300000,"backlog":500000},"window":{"count":100,"age":0,"retry":60},"tuning":{"attempts":8,"strikes":3,"rest":60,"reserve_after":2,"reserve_for":100,"reserve_share":0.1,"tolerance":0.1,"stuck_after":10,"warm_queue":12},"policy":"spread","filtered":false,"rebalancing":{"mode":"manual","interval":300,"goal":null,"tolerance":0.1,"load":"allocation","weights":null,"budget":null,"cooldown":null},"driver":{"operations":["deploy","fence","migrate","poweroff","prefetch","reboot","resize","resume","snapshot","terminate"],"probes":true,"aborts":true,"no_fence":"","no_early_resize":"","no_set":"","abortable":null,"fenceable":null},"headroom":0,"fence_after":null}');
INSERT INTO "settings" VALUES('tenancy','{"queues":[{"name":"open","guarantee":{},"maximum":{},"applications":0,"order":"fifo","by_priority":true,"priority":0,"priority_fence":false,"preempt":null,"preempt_after":30,"preemption_fence":false},{"name":"small","guarantee":{},"maximum":{"cpu":4},"applications":0,"order":"fifo","by_priority":true,"priority":0,"priority_fence":false,"preempt":null,"preempt_after":30,"preemption_fence":false},{"name":"tight","guarantee":{},"maximum":{"cpu":4},"applications":0,"order":"fifo","by_priority":true,"priority":0,"priority_fence":false,"preempt":null,"preempt_after":30,"preemption_fence":false}],"quotas":[{"user":null,"group":"dev","queue":"root","resources":{"cpu":100},"applications":0}]}');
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
INSERT INTO "vms" VALUES('a.1','{"cpu":1}',0,NULL,'running','h1',1798780741.0,3,0,0,NULL,0.0,'','','{"application":"a"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'adopt',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('a.2','{"cpu":1}',0,NULL,'running','h1',1798780741.0,4,0,0,NULL,0.0,'','','{"application":"a"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'adopt',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('b.1','{"cpu":1}',0,NULL,'running','h1',1798780741.0,6,0,0,NULL,0.0,'','','{"application":"b"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'adopt',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('b.2','{"cpu":1}',0,NULL,'running','h1',1798780741.0,7,0,0,NULL,0.0,'','','{"application":"b"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'adopt',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('big','{"cpu":4}',0,NULL,'waiting',NULL,1798780741.0,14,0,0,NULL,0.0,'','','{"pin":"full"}','',NULL,1798780949.0,1,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'request',NULL,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('crowd.0','{"cpu":2}',0,NULL,'waiting',NULL,1798780741.0,12,0,0,NULL,0.0,'','','{"application":"crowd","task_group":"w"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'request',NULL,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('crowd.1','{"cpu":2}',0,NULL,'waiting',NULL,1798780741.0,13,0,0,NULL,0.0,'','','{"application":"crowd","task_group":"w"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'request',NULL,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('filler','{"cpu":3}',0,NULL,'running','full',1798780741.0,1,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'adopt',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('large.0','{"cpu":3}',0,'default','waiting',NULL,1798780741.0,11,0,0,NULL,0.0,'','','{"application":"large"}','',NULL,1798780949.0,1,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'request',NULL,'release','',0,'queue small',3.33333333333333314829e-01,'','',0.0,'','');
INSERT INTO "vms" VALUES('leaving.0','{"cpu":1}',0,NULL,'running','h1',1798780741.0,8,1,0,NULL,0.0,'','','{"application":"leaving"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780741.0,'adopt',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('split.0','{"cpu":1}',0,'doomed','waiting',NULL,1798780741.0,9,0,0,NULL,0.0,'it was running on doomed, which was fenced','','{"application":"split","task_group":"w"}','',NULL,0.0,0,NULL,'',0,'doomed',1798780849.0,NULL,NULL,1798780849.0,'lost',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('split.1','{"cpu":1}',0,'doomed','waiting',NULL,1798780741.0,10,0,0,NULL,0.0,'it was running on doomed, which was fenced','','{"application":"split","task_group":"w"}','',NULL,0.0,0,NULL,'',0,'doomed',1798780849.0,NULL,NULL,1798780849.0,'lost',1798780741.0,'release','',0,'',0.0,'','',0.0,'','');
CREATE UNIQUE INDEX one_action_in_flight_per_vm ON actions (vm)
    WHERE (state = 'applying' OR state = 'timeout') AND vm <> '';
DELETE FROM "sqlite_sequence";
COMMIT;
