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
INSERT INTO "actions" VALUES(13,3,'prefetch','','h2',NULL,'default',0,NULL,NULL,'applying',1798780834.0,1798780834.0,1798780834.0,1,1798781134.0,'',0,'','announce','','alpine',0,'40% copied');
INSERT INTO "actions" VALUES(14,3,'snapshot','saved','h1',NULL,'default',0,NULL,NULL,'applying',1798780834.0,1798780834.0,1798780834.0,1,1798781134.0,'',0,'{"name":"monday"}','perform','','',0,'40% copied');
INSERT INTO "actions" VALUES(15,3,'resize','growing','h1',NULL,'default',0,NULL,NULL,'applying',1798780834.0,1798780834.0,1798780834.0,1,1798781134.0,'',0,'','resize','{"cpu":2000}','',0,'40% copied');
INSERT INTO "actions" VALUES(16,3,'deploy','mended','h2',NULL,'default',0,NULL,NULL,'applying',1798780834.0,1798780834.0,1798780834.0,1,1798781134.0,'',0,'','request','{"cpu":1000}','',0,'40% copied');
INSERT INTO "actions" VALUES(17,3,'deploy','arriving','g2',NULL,'default',0,NULL,NULL,'applying',1798780834.0,1798780834.0,1798780834.0,1,1798781134.0,'',0,'','request','{"cpu":2000,"gpu":1000,"gpu\tdevice 0":1000}','',0,'40% copied');
INSERT INTO "actions" VALUES(18,3,'reboot','stubborn','h1',NULL,'default',0,NULL,NULL,'applying',1798780834.0,1798780834.0,1798780834.0,1,1798781134.0,'its apply ignored a cancellation, and may take effect until that process has ended',0,'','reboot','','',0,'');
INSERT INTO "actions" VALUES(19,4,'migrate','mover','h2','h1','default',0,'make-room',NULL,'applying',1798780834.0,1798780834.0,1798780834.0,1,1798781134.0,'',0,'','submit','{"cpu":1000}','',1,'40% copied');
INSERT INTO "actions" VALUES(20,3,'terminate','brief','h1',NULL,'default',0,NULL,NULL,'applying',1798780849.0,1798780849.0,1798780849.0,1,1798781149.0,'',0,'','release','','',0,'40% copied');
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
INSERT INTO "events" VALUES(2,1,1798780824.0,'[["host","active","added","g1","added","",null],["host","active","added","g2","added","",null]]');
INSERT INTO "events" VALUES(3,3,1798780824.0,'[["host","active","added","cache","added","",null]]');
INSERT INTO "events" VALUES(7,4,1798780824.0,'[["host","active","added","h1","added","",null],["host","active","added","h2","added","",null],["host","active","added","broken","added","",null],["host","active","added","retired","added","",null]]');
INSERT INTO "events" VALUES(8,8,1798780824.0,'[["host","decommissioned","decommission","retired","removed","",null]]');
INSERT INTO "events" VALUES(9,9,1798780824.0,'[["host","active","occupied","h2","occupied","",null]]');
INSERT INTO "events" VALUES(18,10,1798780824.0,'[["vm","running","adopt","saved","h1",[["cpu",1000]],null,""],["vm","running","adopt","grown","h1",[["cpu",1000]],null,""],["vm","running","adopt","growing","h1",[["cpu",1000]],null,""],["vm","running","adopt","stopped","h1",[["cpu",1000]],null,""],["vm","running","adopt","undecided","h1",[["cpu",1000]],null,""],["vm","running","adopt","mover","h1",[["cpu",1000]],null,""],["vm","running","adopt","stubborn","h1",[["cpu",1000]],null,""],["vm","running","adopt","ill","h1",[["cpu",1000]],null,""],["vm","running","adopt","brief","h1",[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(19,19,1798780824.0,'[["vm","running","adopt","found","g1",[["cpu",2000],["gpu",1000]],null,""]]');
INSERT INTO "events" VALUES(20,20,1798780824.0,'[["vm","running","adopt","known","g2",[["cpu",1000],["gpu",1000]],null,""]]');
INSERT INTO "events" VALUES(21,21,1798780824.0,'[["vm","running","facts","known","g2",[["cpu",2000],["gpu",1000]],null,""]]');
INSERT INTO "events" VALUES(22,22,1798780824.0,'[["vm","waiting","request","bound",null,[["cpu",4000],["gpu",500],["memory",4096000]],null,""]]');
INSERT INTO "events" VALUES(24,23,1798780824.0,'[["vm","waiting","request","homing",null,[["cpu",1000]],null,""],["vm","waiting","request","mended",null,[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(25,25,1798780824.0,'[["vm","waiting","request","aborted",null,[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(32,26,1798780824.0,'[["action","ready","request",1,1,"prefetch","","g1","default",null,[],0,null,"debian",""],["action","waiting","request",2,1,"deploy","bound","g1","default",null,[1],0,null,null,""],["action","ready","announce",3,1,"prefetch","","cache","default",null,[],0,null,"new",""],["action","applying","request",1,1,"prefetch","","g1","default",null,[],0,null,"debian",""],["action","applying","announce",3,1,"prefetch","","cache","default",null,[],0,null,"new",""],["vm","starting","request","bound","g1",[["cpu",4000],["gpu",500],["memory",4096000]],null,""],["plan","applying","opened",1]]');
INSERT INTO "events" VALUES(38,33,1798780824.0,'[["action","ready","resize",4,1,"resize","grown","h1"],["action","done","request",1,1,"prefetch","","g1","default",null,[],0,null,"debian",""],["action","ready","request",2,1,"deploy","bound","g1","default",null,[1],0,null,null,""],["action","done","announce",3,1,"prefetch","","cache","default",null,[],0,null,"new",""],["action","applying","request",2,1,"deploy","bound","g1","default",null,[1],0,null,null,""],["action","applying","resize",4,1,"resize","grown","h1"]]');
INSERT INTO "events" VALUES(42,39,1798780824.0,'[["action","ready","submit",5,1,"poweroff","stopped","h1","default",null,[],0,"night",null,""],["action","done","resize",4,1,"resize","grown","h1"],["action","applying","submit",5,1,"poweroff","stopped","h1","default",null,[],0,"night",null,""],["vm","running","resize","grown","h1",[["cpu",2000]],null,""]]');
INSERT INTO "events" VALUES(53,43,1798780824.0,'[["action","ready","request",6,1,"deploy","homing","broken"],["action","ready","request",7,1,"deploy","mended","h2"],["action","ready","request",8,1,"deploy","aborted","h2"],["action","ready","stop",9,1,"poweroff","undecided","h1"],["action","applying","request",6,1,"deploy","homing","broken"],["action","applying","request",7,1,"deploy","mended","h2"],["action","applying","request",8,1,"deploy","aborted","h2"],["action","applying","stop",9,1,"poweroff","undecided","h1"],["vm","starting","request","homing","broken",[["cpu",1000]],null,""],["vm","starting","request","mended","h2",[["cpu",1000]],null,""],["vm","starting","request","aborted","h2",[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(55,54,1798780824.0,'[["action","done","submit",5,1,"poweroff","stopped","h1","default",null,[],0,"night",null,""],["vm","off","submit","stopped","h1",[["cpu",1000]],null,""]]');
INSERT INTO "events" VALUES(58,56,1798780824.0,'[["action","error","request",7,1,"deploy","mended","h2","default",null,[],0,null,null,"no such image"],["action","error","stop",9,1,"poweroff","undecided","h1","default",null,[],0,null,null,"it ignores ACPI"],["vm","parked","failed","mended",null,[["cpu",1000]],null,"#7 deploy mended on h2 ended in error: no such image"]]');
INSERT INTO "events" VALUES(66,59,1798780829.0,'[["action","ready","move",10,1,"migrate","ill","h2","default","h1",[],0,null,null,""],["action","error","request",6,1,"deploy","homing","broken","default",null,[],0,null,null,"no space left"],["action","error","request",8,1,"deploy","aborted","h2","default",null,[],0,null,null,"aborted: it was stopped"],["action","done","request",2,1,"deploy","bound","g1","default",null,[1],0,null,null,""],["action","applying","move",10,1,"migrate","ill","h2","default","h1",[],0,null,null,""],["vm","waiting","failed","homing",null,[["cpu",1000]],null,"#6 deploy homing on broken ended in error: no space left"],["vm","gone","release","aborted",null,[["cpu",1000]],null,"#8 deploy aborted on h2 ended in error: aborted: it was stopped"],["vm","running","request","bound","g1",[["cpu",4000],["gpu",500],["memory",4096000]],null,""]]');
INSERT INTO "events" VALUES(69,67,1798780829.0,'[["action","done","move",10,1,"migrate","ill","h2","default","h1",[],0,null,null,""],["vm","running","move","ill","h2",[["cpu",1000]],null,""],["plan","error","ended",1]]');
INSERT INTO "events" VALUES(73,70,1798780834.0,'[["action","ready","request",11,2,"deploy","homing","h2"],["action","applying","request",11,2,"deploy","homing","h2"],["vm","starting","request","homing","h2",[["cpu",1000]],null,"#6 deploy homing on broken ended in error: no space left"],["plan","applying","opened",2]]');
INSERT INTO "events" VALUES(77,74,1798780834.0,'[["host","draining","failing","broken","schedulability","set aside, having failed VMs that run elsewhere: no space left",null],["action","done","request",11,2,"deploy","homing","h2"],["vm","running","request","homing","h2",[["cpu",1000]],null,""],["plan","done","ended",2]]');
INSERT INTO "events" VALUES(78,78,1798780834.0,'[["vm","paused","found","ill","h2",[["cpu",1000]],null,"its disk is full"]]');
INSERT INTO "events" VALUES(80,79,1798780834.0,'[["vm","waiting","request","refused",null,[["cpu",1000]],null,""],["vm","waiting","request","late",null,[["cpu",99000]],null,""]]');
INSERT INTO "events" VALUES(81,81,1798780834.0,'[["vm","waiting","request","arriving",null,[["cpu",2000],["gpu",1000]],null,""]]');
INSERT INTO "events" VALUES(82,82,1798780834.0,'[["vm","waiting","retry","mended",null,[["cpu",1000]],null,"#7 deploy mended on h2 ended in error: no such image"]]');
INSERT INTO "events" VALUES(88,83,1798780834.0,'[["action","ready","request",12,3,"deploy","refused","h2"],["action","ready","announce",13,3,"prefetch","","h2","default",null,[],0,null,"alpine",""],["action","applying","request",12,3,"deploy","refused","h2"],["action","applying","announce",13,3,"prefetch","","h2","default",null,[],0,null,"alpine",""],["vm","starting","request","refused","h2",[["cpu",1000]],null,""],["plan","applying","opened",3]]');
INSERT INTO "events" VALUES(90,89,1798780834.0,'[["action","ready","perform",14,3,"snapshot","saved","h1"],["action","applying","perform",14,3,"snapshot","saved","h1"]]');
INSERT INTO "events" VALUES(92,91,1798780834.0,'[["action","ready","resize",15,3,"resize","growing","h1"],["action","applying","resize",15,3,"resize","growing","h1"]]');
INSERT INTO "events" VALUES(100,93,1798780834.0,'[["action","ready","request",16,3,"deploy","mended","h2"],["action","ready","request",17,3,"deploy","arriving","g2"],["action","ready","reboot",18,3,"reboot","stubborn","h1"],["action","applying","request",16,3,"deploy","mended","h2"],["action","applying","request",17,3,"deploy","arriving","g2"],["action","applying","reboot",18,3,"reboot","stubborn","h1"],["vm","starting","request","mended","h2",[["cpu",1000]],null,"#7 deploy mended on h2 ended in error: no such image"],["vm","starting","request","arriving","g2",[["cpu",2000],["gpu",1000]],null,""]]');
INSERT INTO "events" VALUES(102,101,1798780834.0,'[["action","waiting","submit",19,4,"migrate","mover","h2","default","h1",[],0,"make-room",null,""],["plan","proposed","opened",4]]');
INSERT INTO "events" VALUES(105,103,1798780834.0,'[["action","ready","submit",19,4,"migrate","mover","h2","default","h1",[],0,"make-room",null,""],["action","applying","submit",19,4,"migrate","mover","h2","default","h1",[],0,"make-room",null,""],["plan","applying","approved",4]]');
INSERT INTO "events" VALUES(107,106,1798780849.0,'[["action","ready","release",20,3,"terminate","brief","h1"],["action","applying","release",20,3,"terminate","brief","h1"]]');
INSERT INTO "events" VALUES(109,108,1798780849.0,'[["host","draining","drain","g2","schedulability","being drained",null],["drain","moving","drain","g2",""]]');
INSERT INTO "events" VALUES(111,110,1798780864.0,'[["action","error","request",12,3,"deploy","refused","h2","default",null,[],0,null,null,"an election is under way"],["vm","waiting","failed","refused",null,[["cpu",1000]],null,"#12 deploy refused on h2 ended in error: an election is under way"]]');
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
INSERT INTO "history" VALUES(1,1,1,'prefetch','','g1',NULL,'default',0,NULL,NULL,'done',1798780824.0,1798780824.0,1798780824.0,1,NULL,'','request','debian',0);
INSERT INTO "history" VALUES(2,3,1,'prefetch','','cache',NULL,'default',0,NULL,NULL,'done',1798780824.0,1798780824.0,1798780824.0,1,NULL,'','announce','new',0);
INSERT INTO "history" VALUES(3,4,1,'resize','grown','h1',NULL,'default',0,NULL,NULL,'done',1798780824.0,1798780824.0,1798780824.0,1,NULL,'','resize','',0);
INSERT INTO "history" VALUES(4,5,1,'poweroff','stopped','h1',NULL,'default',0,'night',NULL,'done',1798780824.0,1798780824.0,1798780824.0,1,NULL,'','submit','',0);
INSERT INTO "history" VALUES(5,7,1,'deploy','mended','h2',NULL,'default',0,NULL,NULL,'error',1798780824.0,1798780824.0,1798780824.0,1,NULL,'no such image','request','',0);
INSERT INTO "history" VALUES(6,9,1,'poweroff','undecided','h1',NULL,'default',0,NULL,NULL,'error',1798780824.0,1798780824.0,1798780824.0,1,NULL,'it ignores ACPI','stop','',0);
INSERT INTO "history" VALUES(7,6,1,'deploy','homing','broken',NULL,'default',0,NULL,NULL,'error',1798780824.0,1798780829.0,1798780824.0,1,NULL,'no space left','request','',0);
INSERT INTO "history" VALUES(8,8,1,'deploy','aborted','h2',NULL,'default',0,NULL,NULL,'error',1798780824.0,1798780829.0,1798780824.0,1,NULL,'aborted: it was stopped','request','',1);
INSERT INTO "history" VALUES(9,2,1,'deploy','bound','g1',NULL,'default',0,NULL,'[1]','done',1798780824.0,1798780829.0,1798780824.0,1,NULL,'','request','',0);
INSERT INTO "history" VALUES(10,10,1,'migrate','ill','h2','h1','default',0,NULL,NULL,'done',1798780829.0,1798780829.0,1798780829.0,1,NULL,'','move','',0);
INSERT INTO "history" VALUES(11,11,2,'deploy','homing','h2',NULL,'default',0,NULL,NULL,'done',1798780834.0,1798780834.0,1798780834.0,1,NULL,'','request','',0);
INSERT INTO "history" VALUES(12,12,3,'deploy','refused','h2',NULL,'default',0,NULL,NULL,'error',1798780834.0,1798780864.0,1798780834.0,1,NULL,'an election is under way','request','',0);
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
INSERT INTO "hosts" VALUES('broken','default','{"cpu":16}','{}','{}','{}','[]','{"failures":1,"failed_at":1798780829.0,"error":"no space left","strikes":1,"rests":1,"resting_until":1798781434.0}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('cache','default','{"cpu":4}','{}','{}','{}','["old"]','{"fetched":["new"],"evicted":["old"],"fetched_at":1798780824.0}',1,'[]','null');
INSERT INTO "hosts" VALUES('g1','default','{"cpu":16,"memory":16384,"gpu":2,"nic":2}','{}','{}','{}','[]','{"fetched":["debian"],"fetched_at":1798780824.0}',NULL,'[{"cpu":8,"memory":8192},{"cpu":8,"memory":8192}]','["gpu","nic"]');
INSERT INTO "hosts" VALUES('g2','default','{"cpu":16,"memory":16384,"gpu":2,"nic":2}','{}','{}','{}','[]','{"hold":"being drained","evacuees":2}',NULL,'[{"cpu":8,"memory":8192},{"cpu":8,"memory":8192}]','["gpu","nic"]');
INSERT INTO "hosts" VALUES('h1','default','{"cpu":16}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h2','default','{"cpu":16}','{}','{}','{"cpu":1}','[]','{"occupied_at":1798780824.0}',NULL,'[]','null');
CREATE TABLE owner (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    epoch INTEGER NOT NULL,
    process TEXT NOT NULL,
    seen_at REAL NOT NULL
);
INSERT INTO "owner" VALUES(1,1,'pid 100 on controller',1798780864.0);
CREATE TABLE plans (
    id INTEGER PRIMARY KEY,
    optimizes TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    ended_at REAL,
    tally TEXT NOT NULL
, approved_at REAL NOT NULL DEFAULT 0);
INSERT INTO "plans" VALUES(1,NULL,1798780824.0,NULL,1798780829.0,'{"done":6,"error":4}',0.0);
INSERT INTO "plans" VALUES(2,NULL,1798780834.0,NULL,1798780834.0,'{"done":1}',0.0);
INSERT INTO "plans" VALUES(3,NULL,1798780834.0,NULL,NULL,'{"applying":7,"error":1}',0.0);
INSERT INTO "plans" VALUES(4,'default',1798780834.0,NULL,NULL,'{"applying":1}',1798780834.0);
CREATE TABLE retired_hosts (
    id TEXT PRIMARY KEY,
    retired_at REAL NOT NULL
) WITHOUT ROWID;
INSERT INTO "retired_hosts" VALUES('retired',1798780824.0);
CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "settings" VALUES('abandoned','[18]');
INSERT INTO "settings" VALUES('alerts','{"storage":"the pool is nearly full"}');
INSERT INTO "settings" VALUES('decommissioned','1');
INSERT INTO "settings" VALUES('drains','{"g2":"moving"}');
INSERT INTO "settings" VALUES('durations','{"download: debian":0.0,"download":0.0,"download: new":0.0,"boot":5.0,"boot: debian":5.0}');
INSERT INTO "settings" VALUES('events','["550b437db47747e2",0]');
INSERT INTO "settings" VALUES('next_action','21');
INSERT INTO "settings" VALUES('next_plan','5');
INSERT INTO "settings" VALUES('paused','false');
INSERT INTO "settings" VALUES('paused_clusters','["west"]');
INSERT INTO "settings" VALUES('settings','{"limits":{"per_host":8,"per_cluster":30,"hosts":{},"clusters":{},"migrations_in":null,"migrations_out":null,"operations":{"fence":1,"prefetch":2},"timeout":300,"timeouts":{},"max_duration":3600,"patience":60,"manual":["default"],"approval_timeout":3600,"probe_interval":0,"probe_timeout":0.2,"history":100000,"events":300000,"backlog":500000},"window":{"count":100,"age":0,"retry":60},"tuning":{"attempts":8,"strikes":1,"rest":600,"reserve_after":2,"reserve_for":300,"reserve_share":0.1,"tolerance":0.1,"stuck_after":10,"warm_queue":12},"policy":"spread","filtered":false,"rebalancing":{"mode":"manual","interval":300,"goal":null,"tolerance":0.1,"load":"allocation","weights":null,"budget":null,"cooldown":null},"driver":{"operations":["deploy","fence","migrate","poweroff","prefetch","reboot","resize","resume","snapshot","terminate"],"probes":true,"aborts":true,"no_fence":"","no_early_resize":"","no_set":"","abortable":["deploy","migrate"],"fenceable":null},"headroom":0,"fence_after":null}');
INSERT INTO "settings" VALUES('tenancy','null');
INSERT INTO "settings" VALUES('why_paused','""');
CREATE TABLE vm_data (
    id TEXT PRIMARY KEY,
    data TEXT,
    facts TEXT,
    facts_at REAL NOT NULL
);
INSERT INTO "vm_data" VALUES('known',NULL,'{"data":{"xml":"<domain name=''it''''s \u96f2''/>"},"resources":{"cpu":2},"hosts":["g1","g2"],"reason":"its disk is on their pool","immovable":"it has a GPU","rebalance":false,"allocation":{"gpu":[1]}}',1798780824.0);
INSERT INTO "vm_data" VALUES('bound','{"template":[1,null]}',NULL,0.0);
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
INSERT INTO "vms" VALUES('arriving','{"cpu":2,"gpu":1}',0,NULL,'starting','g2',1798780834.0,18,0,0,NULL,0.0,'','','{"pin":"g2"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780834.0,'request',NULL,'release','',0,'',0.0,'{"gpu\tdevice 0":1000}','',0.0,'','');
INSERT INTO "vms" VALUES('bound','{"cpu":4,"memory":4096,"gpu":0.5}',0,NULL,'running','g1',1798780824.0,12,0,0,NULL,0.0,'','','{"pin":"g1","cells":1,"image":"debian"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780829.0,'request',1798780829.0,'release','',0,'',0.0,'{"cpu\tcell 0":4000,"gpu\tdevice 1":500,"memory\tcell 0":4096000}','',0.0,'','');
INSERT INTO "vms" VALUES('brief','{"cpu":1}',0,NULL,'running','h1',1798780824.0,9,1,0,NULL,0.0,'','','{"ttl":20}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'adopt',1798780824.0,'ttl','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('found','{"cpu":2,"gpu":1}',0,NULL,'running','g1',1798780824.0,10,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'adopt',1798780824.0,'release','',0,'',0.0,'{"gpu\tdevice 0":1000}','["gpu"]',0.0,'','');
INSERT INTO "vms" VALUES('growing','{"cpu":1}',0,NULL,'running','h1',1798780824.0,3,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'adopt',1798780824.0,'release','{"cpu":3}',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('grown','{"cpu":2}',0,NULL,'running','h1',1798780824.0,2,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'resize',1798780824.0,'release','',1,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('homing','{"cpu":1}',0,NULL,'running','h2',1798780824.0,13,0,0,NULL,0.0,'','','{"prefers":["broken","h2"]}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780834.0,'request',1798780834.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('ill','{"cpu":1}',0,NULL,'paused','h2',1798780824.0,8,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,1798780829.0,'',0,NULL,1798780834.0,NULL,NULL,1798780834.0,'found',1798780824.0,'release','',0,'',0.0,'','',0.0,'its disk is full','');
INSERT INTO "vms" VALUES('known','{"cpu":1,"gpu":1}',0,NULL,'running','g2',1798780824.0,11,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'facts',1798780824.0,'release','',0,'',0.0,'{"gpu\tdevice 1":1000}','',0.0,'','');
INSERT INTO "vms" VALUES('late','{"cpu":99}',0,NULL,'waiting',NULL,1798780834.0,17,0,0,NULL,0.0,'','','{"deadline":3000}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780834.0,'request',NULL,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('mended','{"cpu":1}',0,NULL,'starting','h2',1798780824.0,14,0,0,NULL,0.0,'#7 deploy mended on h2 ended in error: no such image','','{"pin":"h2"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780834.0,'request',NULL,'release','',0,'',0.0,'','',1798780834.0,'','');
INSERT INTO "vms" VALUES('mover','{"cpu":1}',0,NULL,'running','h1',1798780824.0,6,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'adopt',1798780824.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('refused','{"cpu":1}',0,NULL,'waiting',NULL,1798780834.0,16,0,0,'["h2"]',1798780865.0,'#12 deploy refused on h2 ended in error: an election is under way','','{"pin":"h2"}','',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,1798780864.0,1798780864.0,'failed',NULL,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('saved','{"cpu":1}',0,NULL,'running','h1',1798780824.0,1,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'adopt',1798780824.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('stopped','{"cpu":1}',0,NULL,'off','h1',1798780824.0,4,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'submit',1798780824.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('stubborn','{"cpu":1}',0,NULL,'running','h1',1798780824.0,7,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'adopt',1798780824.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('undecided','{"cpu":1}',0,NULL,'running','h1',1798780824.0,5,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,0.0,NULL,NULL,1798780824.0,'adopt',1798780824.0,'release','',0,'',0.0,'','',0.0,'','[9]');
CREATE UNIQUE INDEX one_action_in_flight_per_vm ON actions (vm)
    WHERE (state = 'applying' OR state = 'timeout') AND vm <> '';
DELETE FROM "sqlite_sequence";
COMMIT;
