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
INSERT INTO "actions" VALUES(2,1,'fence','','hanging',NULL,'default',0,NULL,NULL,'applying',1798780772.0,1798780772.0,1798780772.0,1,1798781072.0,'',0,'','failover','','',0,'');
INSERT INTO "actions" VALUES(4,1,'deploy','on-fenced','h2',NULL,'default',0,NULL,NULL,'applying',1798780772.0,1798780772.0,1798780772.0,1,1798781072.0,'',0,'','restart','{"cpu":1000}','',0,'');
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
INSERT INTO "events" VALUES(529,529,1798780739.0,'[["vm","gone","lost","v253","h2",[["cpu",10]],null,"its back end says it is gone"]]');
INSERT INTO "events" VALUES(530,530,1798780739.0,'[["vm","gone","lost","v254","h2",[["cpu",10]],null,"its back end says it is gone"]]');
INSERT INTO "events" VALUES(531,531,1798780739.0,'[["vm","gone","lost","v255","h2",[["cpu",10]],null,"its back end says it is gone"]]');
INSERT INTO "events" VALUES(532,532,1798780739.0,'[["vm","gone","lost","v256","h2",[["cpu",10]],null,"its back end says it is gone"]]');
INSERT INTO "events" VALUES(538,533,1798780741.0,'[["host","draining","unreachable","fenced","schedulability","unreachable: no route to host",null],["host","draining","unreachable","hanging","schedulability","unreachable: no route to host",null],["host","draining","unreachable","jammed","schedulability","unreachable: no route to host",null],["host","draining","timing","fenced","failover","it is powered off if it stays unreachable",null],["host","draining","timing","hanging","failover","it is powered off if it stays unreachable",null],["host","draining","timing","jammed","failover","it is powered off if it stays unreachable",null]]');
INSERT INTO "events" VALUES(551,539,1798780772.0,'[["host","draining","due","fenced","failover","it is fenced once the driver confirms that it is powered off",null],["host","draining","due","hanging","failover","it is fenced once the driver confirms that it is powered off",null],["host","draining","due","jammed","failover","it is fenced once the driver confirms that it is powered off",null],["host","draining","fencing","fenced","schedulability","unreachable: no route to host and being powered off",null],["host","draining","fencing","hanging","schedulability","unreachable: no route to host and being powered off",null],["host","draining","fencing","jammed","schedulability","unreachable: no route to host and being powered off",null],["action","ready","failover",1,1,"fence","","fenced"],["action","ready","failover",2,1,"fence","","hanging"],["action","ready","failover",3,1,"fence","","jammed"],["action","applying","failover",1,1,"fence","","fenced"],["action","applying","failover",2,1,"fence","","hanging"],["action","applying","failover",3,1,"fence","","jammed"],["plan","applying","opened",1]]');
INSERT INTO "events" VALUES(557,552,1798780772.0,'[["host","draining","fencing","jammed","schedulability","unreachable: no route to host",null],["host","draining","fence","fenced","schedulability","fenced and unreachable: no route to host",null],["host","draining","timing","jammed","failover","it is powered off if it stays unreachable",null],["action","done","failover",1,1,"fence","","fenced"],["action","error","failover",3,1,"fence","","jammed","default",null,[],0,null,null,"no answer"],["vm","waiting","lost","on-fenced",null,[["cpu",1000]],null,"it was running on fenced, which was fenced"]]');
INSERT INTO "events" VALUES(560,558,1798780772.0,'[["action","ready","restart",4,1,"deploy","on-fenced","h2"],["action","applying","restart",4,1,"deploy","on-fenced","h2"],["vm","starting","restart","on-fenced","h2",[["cpu",1000]],null,"it was running on fenced, which was fenced"]]');
INSERT INTO "events" VALUES(563,561,1798780774.0,'[["host","draining","reachable","fenced","schedulability","fenced (it answers again, so `vmplan undrain` can put it back in service)",null],["host","draining","unreachable","back","schedulability","unreachable: no route to host",null],["host","draining","timing","back","failover","it is powered off if it stays unreachable",null]]');
INSERT INTO "events" VALUES(568,564,1798780776.0,'[["host","active","reachable","back","schedulability","",null],["host","draining","disabled","disabled","schedulability","its disk is failing",null],["host","active","occupied","h2","occupied","twice",null],["host","active","occupied","h3","occupied","router",null],["vm","parked","missing","missing",null,[["cpu",1000]],null,"it is missing from h1, and may be on back, hanging, jammed"]]');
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
INSERT INTO "history" VALUES(1,1,1,'fence','','fenced',NULL,'default',0,NULL,NULL,'done',1798780772.0,1798780772.0,1798780772.0,1,NULL,'','failover','',0);
INSERT INTO "history" VALUES(2,3,1,'fence','','jammed',NULL,'default',0,NULL,NULL,'error',1798780772.0,1798780772.0,1798780772.0,1,NULL,'no answer','failover','',0);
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
INSERT INTO "hosts" VALUES('back','default','{"cpu":8}','{}','{}','{}','[]','{"unseen":["on-back"]}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('disabled','default','{"cpu":8}','{}','{}','{}','[]','{"disabled":"its disk is failing"}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('fenced','default','{"cpu":8}','{}','{}','{}','[]','{"hold":"fenced","fenced_at":1798780772.0,"returned":true}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h1','default','{"cpu":8}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h2','default','{"cpu":8}','{}','{}','{}','[]','{"strays":[["twice",[["cpu",1000]],"running","a second copy, running on h2",true,1798780776.0,[]]]}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h3','default','{"cpu":8}','{}','{}','{}','[]','{"strays":[["router",[["cpu",1000]],"unmanaged","it is not ours",true,1798780776.0,[]]]}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h4','default','{"cpu":8}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h5','default','{"cpu":8}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('h6','default','{"cpu":8}','{}','{}','{}','[]','{}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('hanging','default','{"cpu":8}','{}','{}','{}','[]','{"lost":"unreachable: no route to host","lost_at":1798780741.0,"failover":"due","fencing":true}',NULL,'[]','null');
INSERT INTO "hosts" VALUES('jammed','default','{"cpu":8}','{}','{}','{}','[]','{"lost":"unreachable: no route to host","lost_at":1798780741.0,"failover":"timing","spared_until":1798780782.0,"fence_failures":1,"fence_error":"#3 fence jammed ended in error: no answer"}',NULL,'[]','null');
CREATE TABLE owner (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    epoch INTEGER NOT NULL,
    process TEXT NOT NULL,
    seen_at REAL NOT NULL
);
INSERT INTO "owner" VALUES(1,1,'pid 100 on controller',1798780776.0);
CREATE TABLE plans (
    id INTEGER PRIMARY KEY,
    optimizes TEXT,
    created_at REAL NOT NULL,
    expires_at REAL,
    ended_at REAL,
    tally TEXT NOT NULL
, approved_at REAL NOT NULL DEFAULT 0);
INSERT INTO "plans" VALUES(1,NULL,1798780772.0,NULL,NULL,'{"applying":2,"done":1,"error":1}',0.0);
CREATE TABLE retired_hosts (
    id TEXT PRIMARY KEY,
    retired_at REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
INSERT INTO "settings" VALUES('abandoned','[]');
INSERT INTO "settings" VALUES('alerts','{"inventory":"set aside: VM astray (it is on unknown, which is not among the hosts)","fencing":"no VM restarts: #3 fence jammed ended in error: no answer"}');
INSERT INTO "settings" VALUES('astray','{"astray":"unknown"}');
INSERT INTO "settings" VALUES('decommissioned','0');
INSERT INTO "settings" VALUES('events','["aa79b7b39c604382",528]');
INSERT INTO "settings" VALUES('gone_at','{"v1":1798780739.0,"v2":1798780739.0,"v3":1798780739.0,"v4":1798780739.0,"v5":1798780739.0,"v6":1798780739.0,"v7":1798780739.0,"v8":1798780739.0,"v9":1798780739.0,"v10":1798780739.0,"v11":1798780739.0,"v12":1798780739.0,"v13":1798780739.0,"v14":1798780739.0,"v15":1798780739.0,"v16":1798780739.0,"v17":1798780739.0,"v18":1798780739.0,"v19":1798780739.0,"v20":1798780739.0,"v21":1798780739.0,"v22":1798780739.0,"v23":1798780739.0,"v24":1798780739.0,"v25":1798780739.0,"v26":1798780739.0,"v27":1798780739.0,"v28":1798780739.0,"v29":1798780739.0,"v30":1798780739.0,"v31":1798780739.0,"v32":1798780739.0,"v33":1798780739.0,"v34":1798780739.0,"v35":1798780739.0,"v36":1798780739.0,"v37":1798780739.0,"v38":1798780739.0,"v39":1798780739.0,"v40":1798780739.0,"v41":1798780739.0,"v42":1798780739.0,"v43":1798780739.0,"v44":1798780739.0,"v45":1798780739.0,"v46":1798780739.0,"v47":1798780739.0,"v48":1798780739.0,"v49":1798780739.0,"v50":1798780739.0,"v51":1798780739.0,"v52":1798780739.0,"v53":1798780739.0,"v54":1798780739.0,"v55":1798780739.0,"v56":1798780739.0,"v57":1798780739.0,"v58":1798780739.0,"v59":1798780739.0,"v60":1798780739.0,"v61":1798780739.0,"v62":1798780739.0,"v63":1798780739.0,"v64":1798780739.0,"v65":1798780739.0,"v66":1798780739.0,"v67":1798780739.0,"v68":1798780739.0,"v69":1798780739.0,"v70":1798780739.0,"v71":1798780739.0,"v72":1798780739.0,"v73":1798780739.0,"v74":1798780739.0,"v75":1798780739.0,"v76":1798780739.0,"v77":1798780739.0,"v78":1798780739.0,"v79":1798780739.0,"v80":1798780739.0,"v81":1798780739.0,"v82":1798780739.0,"v83":1798780739.0,"v84":1798780739.0,"v85":1798780739.0,"v86":1798780739.0,"v87":1798780739.0,"v88":1798780739.0,"v89":1798780739.0,"v90":1798780739.0,"v91":1798780739.0,"v92":1798780739.0,"v93":1798780739.0,"v94":1798780739.0,"v95":1798780739.0,"v96":1798780739.0,"v97":1798780739.0,"v98":1798780739.0,"v99":1798780739.0,"v100":1798780739.0,"v101":1798780739.0,"v102":1798780739.0,"v103":1798780739.0,"v104":1798780739.0,"v105":1798780739.0,"v106":1798780739.0,"v107":1798780739.0,"v108":1798780739.0,"v109":1798780739.0,"v110":1798780739.0,"v111":1798780739.0,"v112":1798780739.0,"v113":1798780739.0,"v114":1798780739.0,"v115":1798780739.0,"v116":1798780739.0,"v117":1798780739.0,"v118":1798780739.0,"v119":1798780739.0,"v120":1798780739.0,"v121":1798780739.0,"v122":1798780739.0,"v123":1798780739.0,"v124":1798780739.0,"v125":1798780739.0,"v126":1798780739.0,"v127":1798780739.0,"v128":1798780739.0,"v129":1798780739.0,"v130":1798780739.0,"v131":1798780739.0,"v132":1798780739.0,"v133":1798780739.0,"v134":1798780739.0,"v135":1798780739.0,"v136":1798780739.0,"v137":1798780739.0,"v138":1798780739.0,"v139":1798780739.0,"v140":1798780739.0,"v141":1798780739.0,"v142":1798780739.0,"v143":1798780739.0,"v144":1798780739.0,"v145":1798780739.0,"v146":1798780739.0,"v147":1798780739.0,"v148":1798780739.0,"v149":1798780739.0,"v150":1798780739.0,"v151":1798780739.0,"v152":1798780739.0,"v153":1798780739.0,"v154":1798780739.0,"v155":1798780739.0,"v156":1798780739.0,"v157":1798780739.0,"v158":1798780739.0,"v159":1798780739.0,"v160":1798780739.0,"v161":1798780739.0,"v162":1798780739.0,"v163":1798780739.0,"v164":1798780739.0,"v165":1798780739.0,"v166":1798780739.0,"v167":1798780739.0,"v168":1798780739.0,"v169":1798780739.0,"v170":1798780739.0,"v171":1798780739.0,"v172":1798780739.0,"v173":1798780739.0,"v174":1798780739.0,"v175":1798780739.0,"v176":1798780739.0,"v177":1798780739.0,"v178":1798780739.0,"v179":1798780739.0,"v180":1798780739.0,"v181":1798780739.0,"v182":1798780739.0,"v183":1798780739.0,"v184":1798780739.0,"v185":1798780739.0,"v186":1798780739.0,"v187":1798780739.0,"v188":1798780739.0,"v189":1798780739.0,"v190":1798780739.0,"v191":1798780739.0,"v192":1798780739.0,"v193":1798780739.0,"v194":1798780739.0,"v195":1798780739.0,"v196":1798780739.0,"v197":1798780739.0,"v198":1798780739.0,"v199":1798780739.0,"v200":1798780739.0,"v201":1798780739.0,"v202":1798780739.0,"v203":1798780739.0,"v204":1798780739.0,"v205":1798780739.0,"v206":1798780739.0,"v207":1798780739.0,"v208":1798780739.0,"v209":1798780739.0,"v210":1798780739.0,"v211":1798780739.0,"v212":1798780739.0,"v213":1798780739.0,"v214":1798780739.0,"v215":1798780739.0,"v216":1798780739.0,"v217":1798780739.0,"v218":1798780739.0,"v219":1798780739.0,"v220":1798780739.0,"v221":1798780739.0,"v222":1798780739.0,"v223":1798780739.0,"v224":1798780739.0,"v225":1798780739.0,"v226":1798780739.0,"v227":1798780739.0,"v228":1798780739.0,"v229":1798780739.0,"v230":1798780739.0,"v231":1798780739.0,"v232":1798780739.0,"v233":1798780739.0,"v234":1798780739.0,"v235":1798780739.0,"v236":1798780739.0,"v237":1798780739.0,"v238":1798780739.0,"v239":1798780739.0,"v240":1798780739.0,"v241":1798780739.0,"v242":1798780739.0,"v243":1798780739.0,"v244":1798780739.0,"v245":1798780739.0,"v246":1798780739.0,"v247":1798780739.0,"v248":1798780739.0,"v249":1798780739.0,"v250":1798780739.0,"v251":1798780739.0,"v252":1798780739.0,"v253":1798780739.0,"v254":1798780739.0,"v255":1798780739.0,"v256":1798780739.0}');
INSERT INTO "settings" VALUES('gone_from','{"v1":"h2","v2":"h2","v3":"h2","v4":"h2","v5":"h2","v6":"h2","v7":"h2","v8":"h2","v9":"h2","v10":"h2","v11":"h2","v12":"h2","v13":"h2","v14":"h2","v15":"h2","v16":"h2","v17":"h2","v18":"h2","v19":"h2","v20":"h2","v21":"h2","v22":"h2","v23":"h2","v24":"h2","v25":"h2","v26":"h2","v27":"h2","v28":"h2","v29":"h2","v30":"h2","v31":"h2","v32":"h2","v33":"h2","v34":"h2","v35":"h2","v36":"h2","v37":"h2","v38":"h2","v39":"h2","v40":"h2","v41":"h2","v42":"h2","v43":"h2","v44":"h2","v45":"h2","v46":"h2","v47":"h2","v48":"h2","v49":"h2","v50":"h2","v51":"h2","v52":"h2","v53":"h2","v54":"h2","v55":"h2","v56":"h2","v57":"h2","v58":"h2","v59":"h2","v60":"h2","v61":"h2","v62":"h2","v63":"h2","v64":"h2","v65":"h2","v66":"h2","v67":"h2","v68":"h2","v69":"h2","v70":"h2","v71":"h2","v72":"h2","v73":"h2","v74":"h2","v75":"h2","v76":"h2","v77":"h2","v78":"h2","v79":"h2","v80":"h2","v81":"h2","v82":"h2","v83":"h2","v84":"h2","v85":"h2","v86":"h2","v87":"h2","v88":"h2","v89":"h2","v90":"h2","v91":"h2","v92":"h2","v93":"h2","v94":"h2","v95":"h2","v96":"h2","v97":"h2","v98":"h2","v99":"h2","v100":"h2","v101":"h2","v102":"h2","v103":"h2","v104":"h2","v105":"h2","v106":"h2","v107":"h2","v108":"h2","v109":"h2","v110":"h2","v111":"h2","v112":"h2","v113":"h2","v114":"h2","v115":"h2","v116":"h2","v117":"h2","v118":"h2","v119":"h2","v120":"h2","v121":"h2","v122":"h2","v123":"h2","v124":"h2","v125":"h2","v126":"h2","v127":"h2","v128":"h2","v129":"h2","v130":"h2","v131":"h2","v132":"h2","v133":"h2","v134":"h2","v135":"h2","v136":"h2","v137":"h2","v138":"h2","v139":"h2","v140":"h2","v141":"h2","v142":"h2","v143":"h2","v144":"h2","v145":"h2","v146":"h2","v147":"h2","v148":"h2","v149":"h2","v150":"h2","v151":"h2","v152":"h2","v153":"h2","v154":"h2","v155":"h2","v156":"h2","v157":"h2","v158":"h2","v159":"h2","v160":"h2","v161":"h2","v162":"h2","v163":"h2","v164":"h2","v165":"h2","v166":"h2","v167":"h2","v168":"h2","v169":"h2","v170":"h2","v171":"h2","v172":"h2","v173":"h2","v174":"h2","v175":"h2","v176":"h2","v177":"h2","v178":"h2","v179":"h2","v180":"h2","v181":"h2","v182":"h2","v183":"h2","v184":"h2","v185":"h2","v186":"h2","v187":"h2","v188":"h2","v189":"h2","v190":"h2","v191":"h2","v192":"h2","v193":"h2","v194":"h2","v195":"h2","v196":"h2","v197":"h2","v198":"h2","v199":"h2","v200":"h2","v201":"h2","v202":"h2","v203":"h2","v204":"h2","v205":"h2","v206":"h2","v207":"h2","v208":"h2","v209":"h2","v210":"h2","v211":"h2","v212":"h2","v213":"h2","v214":"h2","v215":"h2","v216":"h2","v217":"h2","v218":"h2","v219":"h2","v220":"h2","v221":"h2","v222":"h2","v223":"h2","v224":"h2","v225":"h2","v226":"h2","v227":"h2","v228":"h2","v229":"h2","v230":"h2","v231":"h2","v232":"h2","v233":"h2","v234":"h2","v235":"h2","v236":"h2","v237":"h2","v238":"h2","v239":"h2","v240":"h2","v241":"h2","v242":"h2","v243":"h2","v244":"h2","v245":"h2","v246":"h2","v247":"h2","v248":"h2","v249":"h2","v250":"h2","v251":"h2","v252":"h2","v253":"h2","v254":"h2","v255":"h2","v256":"h2"}');
INSERT INTO "settings" VALUES('inventory_at','1798780776.0');
INSERT INTO "settings" VALUES('listed_at','{"hanging":1798780739.0,"jammed":1798780739.0,"back":1798780772.0}');
INSERT INTO "settings" VALUES('next_action','5');
INSERT INTO "settings" VALUES('next_plan','2');
INSERT INTO "settings" VALUES('others_gone_at','1798780739.0');
INSERT INTO "settings" VALUES('paused','false');
INSERT INTO "settings" VALUES('paused_clusters','[]');
INSERT INTO "settings" VALUES('settings','{"limits":{"per_host":1,"per_cluster":30,"hosts":{},"clusters":{},"migrations_in":null,"migrations_out":null,"operations":{"fence":1,"prefetch":1},"timeout":300,"timeouts":{},"max_duration":600,"patience":60,"manual":[],"approval_timeout":3600,"probe_interval":0,"probe_timeout":30,"history":100000,"events":40,"backlog":500000},"window":{"count":100,"age":0,"retry":60},"tuning":{"attempts":8,"strikes":3,"rest":60,"reserve_after":2,"reserve_for":300,"reserve_share":0.1,"tolerance":0.1,"stuck_after":10,"warm_queue":12},"policy":"spread","filtered":false,"rebalancing":{"mode":"manual","interval":300,"goal":null,"tolerance":0.1,"load":"allocation","weights":null,"budget":null,"cooldown":null},"driver":{"operations":["deploy","fence","migrate","poweroff","prefetch","reboot","resize","resume","snapshot","terminate"],"probes":true,"aborts":true,"no_fence":"","no_early_resize":"","no_set":"","abortable":null,"fenceable":["back","disabled","fenced","h1","h2","h3","h4","h5","h6","hanging","jammed"]},"headroom":0,"fence_after":30}');
INSERT INTO "settings" VALUES('tenancy','null');
INSERT INTO "settings" VALUES('why_paused','""');
CREATE TABLE vm_data (
    id TEXT PRIMARY KEY,
    data TEXT,
    facts TEXT,
    facts_at REAL NOT NULL
);
INSERT INTO "vm_data" VALUES('missing','{"disk":1}',NULL,1798780739.0);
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
INSERT INTO "vms" VALUES('missing','{"cpu":1}',0,NULL,'parked',NULL,1798780739.0,6,0,0,NULL,0.0,'it is missing from h1, and may be on back, hanging, jammed','',NULL,'',NULL,0.0,0,NULL,'',0,'default',1798780776.0,1798780776.0,NULL,1798780776.0,'missing',1798780739.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('on-back','{"cpu":1}',0,NULL,'running','back',1798780739.0,4,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,1798780739.0,NULL,NULL,1798780739.0,'found',1798780739.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('on-disabled','{"cpu":1}',0,NULL,'running','disabled',1798780739.0,5,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,1798780739.0,NULL,NULL,1798780739.0,'found',1798780739.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('on-fenced','{"cpu":1}',0,NULL,'starting','h2',1798780739.0,1,0,0,NULL,0.0,'it was running on fenced, which was fenced','',NULL,'',NULL,0.0,0,NULL,'',0,'default',1798780772.0,NULL,NULL,1798780772.0,'restart',1798780739.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('on-hanging','{"cpu":1}',0,NULL,'running','hanging',1798780739.0,2,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,1798780739.0,NULL,NULL,1798780739.0,'found',1798780739.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('on-jammed','{"cpu":1}',0,NULL,'running','jammed',1798780739.0,3,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,1798780739.0,NULL,NULL,1798780739.0,'found',1798780739.0,'release','',0,'',0.0,'','',0.0,'','');
INSERT INTO "vms" VALUES('twice','{"cpu":1}',0,NULL,'running','h1',1798780739.0,7,0,0,NULL,0.0,'','',NULL,'',NULL,0.0,0,NULL,'',0,NULL,1798780739.0,NULL,NULL,1798780739.0,'found',1798780739.0,'release','',0,'',0.0,'','',0.0,'','');
CREATE UNIQUE INDEX one_action_in_flight_per_vm ON actions (vm)
    WHERE (state = 'applying' OR state = 'timeout') AND vm <> '';
DELETE FROM "sqlite_sequence";
COMMIT;
