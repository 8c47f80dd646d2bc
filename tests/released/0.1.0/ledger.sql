BEGIN TRANSACTION;
CREATE TABLE checkpoints (
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    trial INTEGER NOT NULL,
    number INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    time REAL NOT NULL,
    size INTEGER NOT NULL,
    step INTEGER,
    metric REAL,
    PRIMARY KEY (experiment, trial, number)
);
INSERT INTO "checkpoints" VALUES('y9qdanw',0,2,1,1.79819165964522266389e+09,34010,1,2.0);
INSERT INTO "checkpoints" VALUES('y9qdanw',0,3,1,1.79819165972113823893e+09,34012,2,1.0);
INSERT INTO "checkpoints" VALUES('y9qdanw',0,5,2,1.79819167062914371489e+09,34012,3,0.0);
INSERT INTO "checkpoints" VALUES('y9qdanw',0,6,2,1.79819167190982317919e+09,34012,6,3.0);
INSERT INTO "checkpoints" VALUES('y9qdanw',0,7,2,1.79819167244679474831e+09,34012,7,4.0);
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    time REAL NOT NULL,
    text TEXT NOT NULL,
    loud INTEGER NOT NULL
);
INSERT INTO "events" VALUES(1,'y9qdanw',1.7981916520928170681e+09,'Requesting y9qdanw-1',0);
INSERT INTO "events" VALUES(2,'y9qdanw',1.79819165209313631056e+09,'Requesting y9qdanw-2',0);
INSERT INTO "events" VALUES(3,'y9qdanw',1.79819165268438363076e+09,'y9qdanw-2 is up, and setting up',0);
INSERT INTO "events" VALUES(4,'y9qdanw',1.79819165268747806546e+09,'y9qdanw-1 is up, and setting up',0);
INSERT INTO "events" VALUES(5,'y9qdanw',1.79819165450986337656e+09,'y9qdanw-1 is ready, 2 s after its request',0);
INSERT INTO "events" VALUES(6,'y9qdanw',1.79819165450996470449e+09,'y9qdanw-2 is ready, 2 s after its request',0);
INSERT INTO "events" VALUES(7,'y9qdanw',1.79819165451085305213e+09,'Generation 1 starts on 2 nodes, world size 2',0);
INSERT INTO "events" VALUES(8,'y9qdanw',1.79819166023800158498e+09,'y9qdanw-2 is gone: preempted',1);
INSERT INTO "events" VALUES(9,'y9qdanw',1.79819166023845744125e+09,'Generation 1 is stopping: y9qdanw-2 is gone',0);
INSERT INTO "events" VALUES(10,'y9qdanw',1.79819166036215877528e+09,'Requesting y9qdanw-3',0);
INSERT INTO "events" VALUES(11,'y9qdanw',1.79819166045228528974e+09,'Generation 1 lost a node',0);
INSERT INTO "events" VALUES(12,'y9qdanw',1.7981916607494361401e+09,'y9qdanw-3 is up, and setting up',0);
INSERT INTO "events" VALUES(13,'y9qdanw',1.79819166243920874597e+09,'y9qdanw-3 is ready, 2 s after its request',0);
INSERT INTO "events" VALUES(14,'y9qdanw',1.79819166243995118142e+09,'Generation 2 starts on 2 nodes, world size 2',0);
INSERT INTO "events" VALUES(15,'y9qdanw',1798191662.54834,'Resuming from checkpoint 3',0);
INSERT INTO "events" VALUES(16,'y9qdanw',1.79819167174051046378e+09,'Generation 2 is stopping: to be paused',0);
INSERT INTO "events" VALUES(17,'y9qdanw',1.79819167456795835492e+09,'Generation 2 stopped',0);
INSERT INTO "events" VALUES(18,'y9qdanw',1.79819167456832623482e+09,'Releasing y9qdanw-1',0);
INSERT INTO "events" VALUES(19,'y9qdanw',1.79819167456839656832e+09,'Releasing y9qdanw-3',0);
CREATE TABLE experiments (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    spec TEXT NOT NULL,
    ledger TEXT NOT NULL,
    cloud TEXT NOT NULL,
    account TEXT NOT NULL,
    bucket JSON_TEXT NOT NULL,
    profile TEXT,
    versions JSON_TEXT NOT NULL,
    created_at REAL NOT NULL,
    resumed_at REAL NOT NULL,
    state TEXT NOT NULL,
    wanted TEXT NOT NULL,
    reason TEXT,
    tail JSON_TEXT NOT NULL,
    problem TEXT,
    active_seconds REAL NOT NULL,
    ended_at REAL,
    nodes_requested INTEGER NOT NULL,
    supervisor_pid INTEGER,
    hold_seconds REAL NOT NULL,
    held_until REAL,
    owner TEXT NOT NULL,
    synced_at REAL,
    wishes_granted INTEGER NOT NULL,
    notified JSON_TEXT NOT NULL,
    final_cost REAL
);
INSERT INTO "experiments" VALUES('y9qdanw','project','{"name":"project","run":["train.py"],"launcher":"torchrun","workdir":"@FOLDER@/project","setup":null,"python":"@PYTHON@","env":{"GATE":"@FOLDER@/gate","RECORD":"@FOLDER@/record"},"secrets":[],"params":{"pace":0.5,"steps":1000},"param_texts":{"pace":"0.5","steps":"1000"},"data":[{"path":"notes.txt","url":null,"local":"@FOLDER@/notes.txt","command":null}],"supervisor":"local","storage":"file://@FOLDER@/bucket","resources":{"cloud":["local"],"gpus":[],"instance_type":null,"nodes":[2],"procs_per_node":null,"market":"auto","regions":[],"disk_gb":200,"image":null},"checkpoint":{"dir":null,"pattern":null,"resume_args":[],"every_seconds":null,"every_steps":3,"keep":2},"metric":{"name":"score","goal":"min","regex":null},"limits":{"budget":5.0,"max_time":null,"deadline":null,"max_price":null,"max_restarts":3,"stall":1800.0},"search":null,"notify":null}','c7f866a6d333','local','local','{"url": "file://@FOLDER@/bucket", "region": "local"}',NULL,'[{"number": 1, "time": 1798191651.734516, "code": "313bf4a67afa210e663a4db3e6c603134ba5583560574b63790bc4d9a09e65ef", "setup_key": "9b0eb0a5a3dce60f4df58141928607f5", "commit": null, "dirty": false, "data": [{"path": "notes.txt", "kind": "upload", "source": "a74b864283892394a040d540739e5b662b0d7f277837f8c7ae9f16b72f6494e0", "region": null, "size": 8}], "image": []}]',1.79819165173766064638e+09,1.79819165173766064638e+09,'paused','paused',NULL,'[]',NULL,2.28428287506103515629e+01,1.7981916745804893971e+09,3,NULL,0.0,NULL,'here',NULL,2,'[]',NULL);
CREATE TABLE generations (
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    trial INTEGER NOT NULL,
    number INTEGER NOT NULL,
    nodes JSON_TEXT NOT NULL,
    procs INTEGER NOT NULL,
    master_port INTEGER NOT NULL,
    began_at REAL NOT NULL,
    version INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    suspect INTEGER,
    command TEXT NOT NULL,
    ordered_at REAL,
    restored INTEGER,
    started_at REAL,
    steps JSON_TEXT,
    save_seconds REAL,
    reached INTEGER,
    warnings JSON_TEXT NOT NULL,
    ended_at REAL,
    verdict TEXT,
    reason TEXT,
    tail JSON_TEXT NOT NULL,
    PRIMARY KEY (experiment, trial, number)
);
INSERT INTO "generations" VALUES('y9qdanw',0,1,'["y9qdanw-1", "y9qdanw-2"]',1,42013,1.79819165451016569137e+09,1,0,NULL,'kill',1.79819166023829412467e+09,NULL,1.79819165452009272574e+09,'{"first": 0, "last": 4, "total": 1000, "first_at": 1798191658.5538862, "last_at": 1798191660.1348324, "data_wait": 0.008}',1.27187336000133655034e-01,2,'[]',1.79819166036769866948e+09,'preempted','y9qdanw-2 is gone','[]');
INSERT INTO "generations" VALUES('y9qdanw',0,2,'["y9qdanw-1", "y9qdanw-3"]',1,37535,1.79819166243943881987e+09,1,0,NULL,'stop',1.79819167174030494684e+09,3,1.7981916624547049999e+09,'{"first": 2, "last": 7, "total": 1000, "first_at": 1798191669.6714365, "last_at": 1798191671.7388432, "data_wait": 0.005}',1.91717736000100558158e-01,7,'[]',1.79819167447675657268e+09,'stopped','to be paused','[]');
CREATE TABLE ledger (id TEXT NOT NULL);
INSERT INTO "ledger" VALUES('c7f866a6d333');
CREATE TABLE metrics (
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    trial INTEGER NOT NULL,
    name TEXT NOT NULL,
    step INTEGER NOT NULL,
    generation INTEGER NOT NULL,
    time REAL NOT NULL,
    value REAL,
    PRIMARY KEY (experiment, trial, name, step)
) WITHOUT ROWID;
INSERT INTO "metrics" VALUES('y9qdanw',0,'loss',1,1,1.79819165855388617518e+09,9.24006578578385195932e-01);
INSERT INTO "metrics" VALUES('y9qdanw',0,'loss',2,1,1.79819165908335900304e+09,1.47610559780074290792e+00);
INSERT INTO "metrics" VALUES('y9qdanw',0,'loss',3,2,1.7981916696714365482e+09,6.70222563432336659872e-01);
INSERT INTO "metrics" VALUES('y9qdanw',0,'loss',4,2,1.7981916701970458031e+09,9.10308275459589477662e-01);
INSERT INTO "metrics" VALUES('y9qdanw',0,'loss',5,2,1.79819167070886802668e+09,8.80815186971989905195e-02);
INSERT INTO "metrics" VALUES('y9qdanw',0,'loss',6,2,1.79819167121864700322e+09,1.47774706688612833538e+00);
INSERT INTO "metrics" VALUES('y9qdanw',0,'loss',7,2,1.79819167173884320257e+09,1.12675545334156312904e+00);
INSERT INTO "metrics" VALUES('y9qdanw',0,'score',1,1,1.79819165855388617518e+09,2.0);
INSERT INTO "metrics" VALUES('y9qdanw',0,'score',2,1,1.79819165908335900304e+09,1.0);
INSERT INTO "metrics" VALUES('y9qdanw',0,'score',3,2,1.7981916696714365482e+09,0.0);
INSERT INTO "metrics" VALUES('y9qdanw',0,'score',4,2,1.7981916701970458031e+09,1.0);
INSERT INTO "metrics" VALUES('y9qdanw',0,'score',5,2,1.79819167070886802668e+09,2.0);
INSERT INTO "metrics" VALUES('y9qdanw',0,'score',6,2,1.79819167121864700322e+09,3.0);
INSERT INTO "metrics" VALUES('y9qdanw',0,'score',7,2,1.79819167173884320257e+09,4.0);
CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    token TEXT NOT NULL,
    offer JSON_TEXT NOT NULL,
    disk_gb INTEGER NOT NULL,
    requested_at REAL NOT NULL,
    expires_at REAL NOT NULL,
    price_cap REAL,
    state TEXT NOT NULL,
    sources JSON_TEXT NOT NULL,
    image TEXT,
    sent_at REAL,
    machine JSON_TEXT,
    seen_at REAL,
    host_keys JSON_TEXT NOT NULL,
    ready_at REAL,
    rank INTEGER,
    drill_at REAL,
    gone_at REAL,
    cause TEXT,
    detail JSON_TEXT NOT NULL,
    ended_at REAL,
    prices JSON_TEXT NOT NULL,
    gpus JSON_TEXT NOT NULL,
    role TEXT NOT NULL,
    adopted INTEGER NOT NULL
);
INSERT INTO "nodes" VALUES('y9qdanw-1','y9qdanw','ae02011b-34b5-45bd-b519-0468153c4a65','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false}',200,1.79819165209220075611e+09,1798200201.0,NULL,'terminated','[]','local',1.79819165211164522168e+09,'{"id": "y9qdanw-1", "tags": {"ledger": "c7f866a6d333", "experiment": "y9qdanw", "node": "y9qdanw-1", "expires_at": 1798200201}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/y9qdanw-1/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798191674.5803313}',1.79819166038688135148e+09,'[]',1.79819165450884199146e+09,0,NULL,1.79819167458033132549e+09,'released','[]',1.79819167458033132549e+09,'[{"since": 1798191652.0922008, "price": 1.0}, {"since": 1798191674.7493892, "price": 1.0}]','[]','node',0);
INSERT INTO "nodes" VALUES('y9qdanw-2','y9qdanw','0a951cac-b7fc-468f-b41c-b0cef5b68951','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false}',200,1.79819165209220075611e+09,1798200201.0,NULL,'terminated','[]','local',1.79819165210740590098e+09,'{"id": "y9qdanw-2", "tags": {"ledger": "c7f866a6d333", "experiment": "y9qdanw", "node": "y9qdanw-2", "expires_at": 1798200201}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/y9qdanw-2/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798191660.2413547}',1.79819166024115705492e+09,'[]',1.79819165450882339479e+09,1,1.7981916602014489174e+09,1.79819166024135470389e+09,'preempted','[]',1.79819166024135470389e+09,'[{"since": 1798191652.0922008, "price": 1.0}, {"since": 1798191660.3562694, "price": 1.0}]','[]','node',0);
INSERT INTO "nodes" VALUES('y9qdanw-3','y9qdanw','05be4566-4f23-4333-aacd-4318628a60e6','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false}',200,1.79819166036146473887e+09,1798200629.0,NULL,'terminated','[]','local',1.79819166037563323975e+09,'{"id": "y9qdanw-3", "tags": {"ledger": "c7f866a6d333", "experiment": "y9qdanw", "node": "y9qdanw-3", "expires_at": 1798200629}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/y9qdanw-3/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798191674.5804894}',1.79819167474809503554e+09,'[]',1.79819166243816065784e+09,1,NULL,1.7981916745804893971e+09,'released','[]',1.7981916745804893971e+09,'[{"since": 1798191660.3614647, "price": 1.0}, {"since": 1798191674.754917, "price": 1.0}]','[]','node',0);
CREATE TABLE refusals (
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    pool TEXT NOT NULL,
    offer JSON_TEXT NOT NULL,
    kind TEXT NOT NULL,
    scope TEXT NOT NULL,
    message TEXT NOT NULL,
    time REAL NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (experiment, pool)
);
CREATE TABLE trials (
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    number INTEGER NOT NULL,
    params JSON_TEXT NOT NULL,
    state TEXT NOT NULL,
    step INTEGER,
    metric REAL,
    rungs JSON_TEXT NOT NULL,
    restore INTEGER,
    generations INTEGER NOT NULL,
    PRIMARY KEY (experiment, number)
);
INSERT INTO "trials" VALUES('y9qdanw',0,'{"pace": 0.5, "steps": 1000}','pending',7,0.0,'[]',NULL,2);
CREATE TABLE wishes (
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    state TEXT,
    spec TEXT,
    versions JSON_TEXT NOT NULL,
    restore INTEGER,
    drill TEXT,
    drill_at REAL,
    note TEXT,
    number INTEGER NOT NULL,
    PRIMARY KEY (experiment, number)
);
CREATE INDEX nodes_by_experiment ON nodes (experiment);
CREATE INDEX checkpoints_in_order ON checkpoints (experiment);
CREATE INDEX events_by_experiment ON events (experiment, id);
COMMIT;
PRAGMA user_version = 1;
