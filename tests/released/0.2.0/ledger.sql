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
INSERT INTO "checkpoints" VALUES('e57mwvj',0,2,1,1.79871787340006041521e+09,34015,1,2.0);
INSERT INTO "checkpoints" VALUES('e57mwvj',0,3,1,1.79871787393881130221e+09,34017,2,1.0);
INSERT INTO "checkpoints" VALUES('e57mwvj',0,4,1,1.79871787442355751986e+09,34017,3,0.0);
INSERT INTO "checkpoints" VALUES('e57mwvj',0,5,1,1.79871787476362156865e+09,33666,4,1.0);
INSERT INTO "checkpoints" VALUES('e57mwvj',0,7,2,1.79871788158634901043e+09,34017,6,3.0);
INSERT INTO "checkpoints" VALUES('e57mwvj',0,8,2,1.79871788309446120268e+09,34018,9,6.0);
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    time REAL NOT NULL,
    text TEXT NOT NULL,
    loud INTEGER NOT NULL
);
INSERT INTO "events" VALUES(1,'e57mwvj',1.79871786601615405083e+09,'Requesting e57mwvj-1',0);
INSERT INTO "events" VALUES(2,'e57mwvj',1.79871786601696467397e+09,'Requesting e57mwvj-2',0);
INSERT INTO "events" VALUES(3,'e57mwvj',1.79871786668636322024e+09,'e57mwvj-2 has booted, and is setting up',0);
INSERT INTO "events" VALUES(4,'e57mwvj',1.79871786676884269718e+09,'e57mwvj-1 has booted, and is setting up',0);
INSERT INTO "events" VALUES(5,'e57mwvj',1.79871786863115620605e+09,'e57mwvj-2 is ready, 3 s after its request',0);
INSERT INTO "events" VALUES(6,'e57mwvj',1.79871786925317120545e+09,'e57mwvj-1 is ready, 4 s after its request',0);
INSERT INTO "events" VALUES(7,'e57mwvj',1.79871786925500059131e+09,'Generation 1 starts on 2 nodes, world size 2',0);
INSERT INTO "events" VALUES(8,'e57mwvj',1.79871787442504739765e+09,'e57mwvj-2 is gone: preempted',1);
INSERT INTO "events" VALUES(9,'e57mwvj',1.79871787442608928675e+09,'Generation 1 is stopping: e57mwvj-2 is gone',0);
INSERT INTO "events" VALUES(10,'e57mwvj',1.79871787445679736142e+09,'Requesting e57mwvj-3',0);
INSERT INTO "events" VALUES(11,'e57mwvj',1.79871787486860513693e+09,'Generation 1 lost a node',0);
INSERT INTO "events" VALUES(12,'e57mwvj',1.79871787508591246605e+09,'e57mwvj-3 has booted, and is setting up',0);
INSERT INTO "events" VALUES(13,'e57mwvj',1.79871787695525550839e+09,'e57mwvj-3 is ready, 2 s after its request',0);
INSERT INTO "events" VALUES(14,'e57mwvj',1.79871787695675969124e+09,'Generation 2 starts on 2 nodes, world size 2',0);
INSERT INTO "events" VALUES(15,'e57mwvj',1.79871787706675171853e+09,'Restored the checkpoint (step 4)',0);
INSERT INTO "events" VALUES(16,'e57mwvj',1.79871788262432742112e+09,'Generation 2 is stopping: to be paused',0);
INSERT INTO "events" VALUES(17,'e57mwvj',1.79871788494538736346e+09,'Generation 2 stopped',0);
INSERT INTO "events" VALUES(18,'e57mwvj',1.79871788494605398182e+09,'Releasing e57mwvj-1',0);
INSERT INTO "events" VALUES(19,'e57mwvj',1.79871788494630265239e+09,'Releasing e57mwvj-3',0);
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
INSERT INTO "experiments" VALUES('e57mwvj','project','{"name":"project","run":["train.py"],"launcher":"torchrun","workdir":"@FOLDER@/project","setup":null,"python":"@PYTHON@","env":{"GATE":"@FOLDER@/gate","RECORD":"@FOLDER@/record"},"secrets":[],"params":{"pace":0.5,"steps":1000},"param_texts":{"pace":"0.5","steps":"1000"},"data":[{"path":"notes.txt","url":null,"local":"@FOLDER@/notes.txt","command":null}],"supervisor":"local","storage":"file://@FOLDER@/bucket","resources":{"cloud":["local"],"gpus":[],"instance_type":null,"nodes":[2],"procs_per_node":null,"market":"auto","regions":[],"disk_gb":200,"image":null},"checkpoint":{"dir":null,"pattern":null,"resume_args":[],"every_seconds":null,"every_steps":3,"keep":2},"metric":{"name":"score","goal":"min","regex":null},"limits":{"budget":5.0,"max_time":null,"deadline":null,"max_price":null,"max_restarts":3,"stall":1800.0},"search":null,"notify":null}','37b95606004f','local','local','{"url": "file://@FOLDER@/bucket", "region": "local", "shared": false, "endpoint": null}',NULL,'[{"number": 1, "time": 1798717864.5681088, "code": "a63d537cac142322f0fe286c57dcc269ba35cec7bf8fe63d80a1acd5fd44c621", "setup_key": "9b0eb0a5a3dce60f4df58141928607f5", "commit": null, "dirty": false, "data": [{"path": "notes.txt", "kind": "upload", "source": "a74b864283892394a040d540739e5b662b0d7f277837f8c7ae9f16b72f6494e0", "region": null, "size": 8}], "image": [], "agent": "0.2.0", "warnings": []}]',1.79871786458124017712e+09,1.79871786458124017712e+09,'paused','paused',NULL,'[]',NULL,2.03712987899780273437e+01,1.79871788495253896711e+09,3,NULL,0.0,NULL,'here',NULL,2,'[]',NULL);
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
INSERT INTO "generations" VALUES('e57mwvj',0,1,'["e57mwvj-1", "e57mwvj-2"]',1,41173,1.79871786925363302224e+09,1,0,NULL,'kill',1.79871787477681803705e+09,NULL,1.79871786927892231937e+09,'{"first": 0, "last": 4, "total": 1000, "first_at": 1798717872.641396, "last_at": 1798717874.2115424, "data_wait": 0.01, "recovery": "survivors_save", "recovery_reason": "it calls run.mean before its loop", "in_place": false}',2.17923533000430325046e-01,4,'[]',1.79871787445253968236e+09,'preempted','e57mwvj-2 is gone','[]');
INSERT INTO "generations" VALUES('e57mwvj',0,2,'["e57mwvj-1", "e57mwvj-3"]',1,39151,1.79871787695572972302e+09,1,0,NULL,'stop',1.79871788262382531161e+09,5,1.79871787698072266572e+09,'{"first": 4, "last": 9, "total": 1000, "first_at": 1798717880.3344338, "last_at": 1798717882.3908825, "data_wait": 0.008, "recovery": "survivors_save", "recovery_reason": "it calls run.mean before its loop", "in_place": false}',1.96605556000577053055e-01,9,'[]',1.79871788488056111332e+09,'stopped','to be paused','[]');
CREATE TABLE ledger (id TEXT NOT NULL);
INSERT INTO "ledger" VALUES('37b95606004f');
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
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',1,1,1.79871787264139604573e+09,9.24006578578385195932e-01);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',2,1,1.79871787316128301618e+09,1.47610559780074290792e+00);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',3,1,1.79871787369651317599e+09,6.70222563432336659872e-01);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',4,1,1.79871787421154236789e+09,9.10308275459589477662e-01);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',5,2,1.79871788033443379397e+09,8.80815186971989905195e-02);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',6,2,1.79871788084306859969e+09,1.47774706688612833538e+00);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',7,2,1.79871788135908961293e+09,1.12675545334156312904e+00);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',8,2,1.7987178818812978268e+09,6.10859855206378532521e-01);
INSERT INTO "metrics" VALUES('e57mwvj',0,'loss',9,2,1.79871788239088249206e+09,3.55467039788654126653e-01);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',1,1,1.79871787264139604573e+09,2.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',2,1,1.79871787316128301618e+09,1.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',3,1,1.79871787369651317599e+09,0.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',4,1,1.79871787421154236789e+09,1.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',5,2,1.79871788033443379397e+09,2.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',6,2,1.79871788084306859969e+09,3.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',7,2,1.79871788135908961293e+09,4.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',8,2,1.7987178818812978268e+09,5.0);
INSERT INTO "metrics" VALUES('e57mwvj',0,'score',9,2,1.79871788239088249206e+09,6.0);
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
INSERT INTO "nodes" VALUES('e57mwvj-1','e57mwvj','a52370f0-3078-4360-865b-6b349ccfb18f','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false, "efa_cards": 0, "traits": null}',200,1.79871786556891369822e+09,1798726414.0,NULL,'terminated','[]','local',1.79871786603992581373e+09,'{"id": "e57mwvj-1", "tags": {"ledger": "37b95606004f", "experiment": "e57mwvj", "node": "e57mwvj-1", "expires_at": 1798726414}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/e57mwvj-1/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798717884.9498138, "job": null}',1.79871788508568120003e+09,'[]',1.79871786925170493122e+09,0,NULL,1.79871788494981384273e+09,'released','[]',1.79871788494981384273e+09,'[{"since": 1798717865.5689137, "price": 1.0}, {"since": 1798717885.093583, "price": 1.0}]','[]','node',0);
INSERT INTO "nodes" VALUES('e57mwvj-2','e57mwvj','c66f17ee-1693-4851-936d-27af39b321cd','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false, "efa_cards": 0, "traits": null}',200,1.79871786556891369822e+09,1798726414.0,NULL,'terminated','[]','local',1.79871786603628516201e+09,'{"id": "e57mwvj-2", "tags": {"ledger": "37b95606004f", "experiment": "e57mwvj", "node": "e57mwvj-2", "expires_at": 1798726414}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/e57mwvj-2/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798717874.4306242, "job": null}',1798717874.521,'[]',1.79871786863002276419e+09,1,1.79871787390329217906e+09,1.79871787443062424666e+09,'preempted','[]',1.79871787443062424666e+09,'[{"since": 1798717865.5689137, "price": 1.0}, {"since": 1798717874.6038303, "price": 1.0}]','[]','node',0);
INSERT INTO "nodes" VALUES('e57mwvj-3','e57mwvj','cbe935d7-6b90-4dbc-9097-895f6a36e8ff','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false, "efa_cards": 0, "traits": null}',200,1.79871787445476579662e+09,1798726842.0,NULL,'terminated','[]','local',1.79871787450837731367e+09,'{"id": "e57mwvj-3", "tags": {"ledger": "37b95606004f", "experiment": "e57mwvj", "node": "e57mwvj-3", "expires_at": 1798726842}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/e57mwvj-3/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798717884.952539, "job": null}',1.79871787459272956845e+09,'[]',1.79871787695415544508e+09,1,NULL,1.79871788495253896711e+09,'released','[]',1.79871788495253896711e+09,'[{"since": 1798717874.4547658, "price": 1.0}, {"since": 1798717885.0866137, "price": 1.0}]','[]','node',0);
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
INSERT INTO "trials" VALUES('e57mwvj',0,'{"pace": 0.5, "steps": 1000}','pending',9,0.0,'[]',NULL,2);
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
