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
INSERT INTO "checkpoints" VALUES('a5yrgg2',0,2,1,1.79819517423290610317e+09,34010,1,2.0);
INSERT INTO "checkpoints" VALUES('a5yrgg2',0,3,1,1.79819517462798571585e+09,34012,2,1.0);
INSERT INTO "checkpoints" VALUES('a5yrgg2',0,4,1,1.79819517511725139613e+09,34012,3,0.0);
INSERT INTO "checkpoints" VALUES('a5yrgg2',0,6,2,1.79819518833252882956e+09,34012,6,3.0);
INSERT INTO "checkpoints" VALUES('a5yrgg2',0,7,2,1.79819518923124051093e+09,34013,9,6.0);
INSERT INTO "checkpoints" VALUES('a5yrgg2',0,8,2,1.7981951897392647266e+09,34014,10,7.0);
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    experiment TEXT NOT NULL REFERENCES experiments ON DELETE CASCADE,
    time REAL NOT NULL,
    text TEXT NOT NULL,
    loud INTEGER NOT NULL
);
INSERT INTO "events" VALUES(1,'a5yrgg2',1.79819516068299126623e+09,'Requesting a5yrgg2-1',0);
INSERT INTO "events" VALUES(2,'a5yrgg2',1.79819516068570876116e+09,'Requesting a5yrgg2-2',0);
INSERT INTO "events" VALUES(3,'a5yrgg2',1.79819516157704567906e+09,'a5yrgg2-2 is up, and setting up',0);
INSERT INTO "events" VALUES(4,'a5yrgg2',1.79819516162918329243e+09,'a5yrgg2-1 is up, and setting up',0);
INSERT INTO "events" VALUES(5,'a5yrgg2',1.79819516541059255601e+09,'a5yrgg2-2 is ready, 5 s after its request',0);
INSERT INTO "events" VALUES(6,'a5yrgg2',1.79819516550780963892e+09,'a5yrgg2-1 is ready, 5 s after its request',0);
INSERT INTO "events" VALUES(7,'a5yrgg2',1.79819516551024222378e+09,'Generation 1 starts on 2 nodes, world size 2',0);
INSERT INTO "events" VALUES(8,'a5yrgg2',1.7981951751904270649e+09,'a5yrgg2-2 is gone: preempted',1);
INSERT INTO "events" VALUES(9,'a5yrgg2',1.79819517519085907931e+09,'Generation 1 is stopping: a5yrgg2-2 is gone',0);
INSERT INTO "events" VALUES(10,'a5yrgg2',1.79819517537673330314e+09,'Requesting a5yrgg2-3',0);
INSERT INTO "events" VALUES(11,'a5yrgg2',1.7981951754398174286e+09,'Generation 1 lost a node',0);
INSERT INTO "events" VALUES(12,'a5yrgg2',1.79819517606950688357e+09,'a5yrgg2-3 is up, and setting up',0);
INSERT INTO "events" VALUES(13,'a5yrgg2',1.79819517810434699057e+09,'a5yrgg2-3 is ready, 3 s after its request',0);
INSERT INTO "events" VALUES(14,'a5yrgg2',1.79819517810501527778e+09,'Generation 2 starts on 2 nodes, world size 2',0);
INSERT INTO "events" VALUES(15,'a5yrgg2',1.79819517821441793442e+09,'Resuming from checkpoint 4',0);
INSERT INTO "events" VALUES(16,'a5yrgg2',1.79819518930888295167e+09,'Generation 2 is stopping: to be paused',0);
INSERT INTO "events" VALUES(17,'a5yrgg2',1.7981951919371552467e+09,'Generation 2 stopped',0);
INSERT INTO "events" VALUES(18,'a5yrgg2',1.79819519193764281277e+09,'Releasing a5yrgg2-1',0);
INSERT INTO "events" VALUES(19,'a5yrgg2',1.79819519193773341182e+09,'Releasing a5yrgg2-3',0);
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
INSERT INTO "experiments" VALUES('a5yrgg2','project','{"name":"project","run":["train.py"],"launcher":"torchrun","workdir":"@FOLDER@/project","setup":null,"python":"@PYTHON@","env":{"GATE":"@FOLDER@/gate","RECORD":"@FOLDER@/record"},"secrets":[],"params":{"pace":0.5,"steps":1000},"param_texts":{"pace":"0.5","steps":"1000"},"data":[{"path":"notes.txt","url":null,"local":"@FOLDER@/notes.txt","command":null}],"supervisor":"local","storage":"file://@FOLDER@/bucket","resources":{"cloud":["local"],"gpus":[],"instance_type":null,"nodes":[2],"procs_per_node":null,"market":"auto","regions":[],"disk_gb":200,"image":null},"checkpoint":{"dir":null,"pattern":null,"resume_args":[],"every_seconds":null,"every_steps":3,"keep":2},"metric":{"name":"score","goal":"min","regex":null},"limits":{"budget":5.0,"max_time":null,"deadline":null,"max_price":null,"max_restarts":3,"stall":1800.0},"search":null,"notify":null}','7863894ebd7f','local','local','{"url": "file://@FOLDER@/bucket", "region": "local"}',NULL,'[{"number": 1, "time": 1798195160.03061, "code": "848db80e0a15ef2433d222d9ede6980675528eeab8b7aba56eac4239d4159722", "setup_key": "9b0eb0a5a3dce60f4df58141928607f5", "commit": null, "dirty": false, "data": [{"path": "notes.txt", "kind": "upload", "source": "a74b864283892394a040d540739e5b662b0d7f277837f8c7ae9f16b72f6494e0", "region": null, "size": 8}], "image": []}]',1.79819516003900671009e+09,1.79819516003900671009e+09,'paused','paused',NULL,'[]',NULL,3.19011409282684326176e+01,1.79819519194014763828e+09,3,NULL,0.0,NULL,'here',NULL,2,'[]',NULL);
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
INSERT INTO "generations" VALUES('a5yrgg2',0,1,'["a5yrgg2-1", "a5yrgg2-2"]',1,42855,1.79819516550817584989e+09,1,0,NULL,'kill',1.79819517519072580337e+09,NULL,1.79819516553494882578e+09,'{"first": 0, "last": 4, "total": 1000, "first_at": 1798195173.220161, "last_at": 1798195174.8171606, "data_wait": 0.018}',2.72477949999483826104e-01,3,'[]',1.79819517533845257763e+09,'preempted','a5yrgg2-2 is gone','[]');
INSERT INTO "generations" VALUES('a5yrgg2',0,2,'["a5yrgg2-1", "a5yrgg2-3"]',1,46211,1.79819517810455536846e+09,1,0,NULL,'stop',1.79819518930873394014e+09,4,1.79819517812215685847e+09,'{"first": 3, "last": 10, "total": 1000, "first_at": 1798195185.9859192, "last_at": 1798195189.06417, "data_wait": 0.004}',1.74147025999445759225e-01,10,'[]',1.79819519186464977264e+09,'stopped','to be paused','[]');
CREATE TABLE ledger (id TEXT NOT NULL);
INSERT INTO "ledger" VALUES('7863894ebd7f');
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
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',1,1,1.79819517322016096116e+09,9.24006578578385195932e-01);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',2,1,1.7981951737707483768e+09,1.47610559780074290792e+00);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',3,1,1.79819517428796434403e+09,6.70222563432336659872e-01);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',4,2,1.79819518598591923715e+09,9.10308275459589477662e-01);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',5,2,1.79819518649528026577e+09,8.80815186971989905195e-02);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',6,2,1.79819518700584292415e+09,1.47774706688612833538e+00);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',7,2,1.79819518752639198305e+09,1.12675545334156312904e+00);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',8,2,1.79819518803737449642e+09,6.10859855206378532521e-01);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',9,2,1.79819518854837012288e+09,3.55467039788654126653e-01);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'loss',10,2,1798195189.06417,1.77758256886674126384e-01);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',1,1,1.79819517322016096116e+09,2.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',2,1,1.7981951737707483768e+09,1.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',3,1,1.79819517428796434403e+09,0.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',4,2,1.79819518598591923715e+09,1.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',5,2,1.79819518649528026577e+09,2.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',6,2,1.79819518700584292415e+09,3.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',7,2,1.79819518752639198305e+09,4.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',8,2,1.79819518803737449642e+09,5.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',9,2,1.79819518854837012288e+09,6.0);
INSERT INTO "metrics" VALUES('a5yrgg2',0,'score',10,2,1798195189.06417,7.0);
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
INSERT INTO "nodes" VALUES('a5yrgg2-1','a5yrgg2','3c379a4d-df0b-4c71-ab53-8c941816fabf','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false}',200,1.79819516068221855161e+09,1798203709.0,NULL,'terminated','[]','local',1.79819516069978117944e+09,'{"id": "a5yrgg2-1", "tags": {"ledger": "7863894ebd7f", "experiment": "a5yrgg2", "node": "a5yrgg2-1", "expires_at": 1798203709}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/a5yrgg2-1/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798195191.9401476}',1.79819519206724381444e+09,'[]',1.79819516550654816622e+09,0,NULL,1.79819519194014763828e+09,'released','[]',1.79819519194014763828e+09,'[{"since": 1798195160.6822186, "price": 1.0}, {"since": 1798195192.0728085, "price": 1.0}]','[]','node',0);
INSERT INTO "nodes" VALUES('a5yrgg2-2','a5yrgg2','8f901911-36a3-4490-9d87-1ede60da26ad','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false}',200,1.79819516068221855161e+09,1798203709.0,NULL,'terminated','[]','local',1.79819516072452759746e+09,'{"id": "a5yrgg2-2", "tags": {"ledger": "7863894ebd7f", "experiment": "a5yrgg2", "node": "a5yrgg2-2", "expires_at": 1798203709}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/a5yrgg2-2/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798195175.1938949}',1.79819517519311189652e+09,'[]',1.79819516540811443327e+09,1,1.79819517508522367472e+09,1.79819517519389486309e+09,'preempted','[]',1.79819517519389486309e+09,'[{"since": 1798195160.6822186, "price": 1.0}, {"since": 1798195175.3675754, "price": 1.0}]','[]','node',0);
INSERT INTO "nodes" VALUES('a5yrgg2-3','a5yrgg2','23e82d79-c531-44f6-8da8-e6106874b3c0','{"cloud": "local", "region": "local", "zone": "local", "instance_type": "local", "market": "spot", "price": 1.0, "on_demand_price": 1.0, "extras_price": 0.0, "gpu": null, "gpu_count": 0, "gpu_memory_gb": 0, "vcpus": 2, "memory_gb": 0, "arch": "x86_64", "estimate": false}',200,1.7981951753759703636e+09,1798204138.0,NULL,'terminated','[]','local',1798195175.39149,'{"id": "a5yrgg2-3", "tags": {"ledger": "7863894ebd7f", "experiment": "a5yrgg2", "node": "a5yrgg2-3", "expires_at": 1798204138}, "region": "local", "zone": "local", "state": "gone", "address": "@FOLDER@/home/local/nodes/a5yrgg2-3/shell", "private_address": "127.0.0.1", "reason": "terminated", "ended_at": 1798195191.9398735}',1.79819519193996286391e+09,'[]',1.79819517810273122792e+09,1,NULL,1.79819519193987345691e+09,'released','[]',1.79819519193987345691e+09,'[{"since": 1798195175.3759704, "price": 1.0}, {"since": 1798195192.0684907, "price": 1.0}]','[]','node',0);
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
INSERT INTO "trials" VALUES('a5yrgg2',0,'{"pace": 0.5, "steps": 1000}','pending',10,0.0,'[]',NULL,2);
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
