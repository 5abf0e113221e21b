//! Feeds any bytes to one of the Flight calls, which must refuse them or give a whole reply.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};

use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::{Action, FlightDescriptor, Ticket};
use futures::TryStreamExt;
use hopfeed_engine::Catalog;
use hopfeed_engine::pipeline::{Pipeline, Settings};
use hopfeed_proto as proto;
use hopfeed_server::Flight;
use hopfeed_store::Store;
use tokio::runtime::{Builder, Runtime};
use tonic::{Code, Status};

/// The first byte of an input chooses the call. Lower ones are for the parsers of files.
pub const FIRST_CHOICE: u8 = 200;
const CALLS: [&str; 9] = [
    "get",
    "info",
    "prepare",
    "supply",
    "lookup",
    "original_ids",
    "open_table",
    "derive",
    "inspect",
];

const SPEC: &str = r#"
nodes.n = { file = "nodes", split = "split", columns = { x = "a..b", born = "born" } }
[edges."n/to/n"]
file = "edges"
time = "t"
columns = { w = "w", t = "t", kept = "kept" }
"#;
const FILES: [(&str, &str); 3] = [
    ("graph.toml", SPEC),
    (
        "nodes",
        "id,a,b,born,split\n0,1.5,2,1,train\n1,3,4,2,train\n2,5,6,3,val\n3,7,8,4,train\n4,9,0,5,test\n",
    ),
    (
        "edges",
        "src,dst,t,w,kept\n1,0,1,1,true\n2,0,2,0.5,true\n3,0,3,0,false\n0,1,4,2,true\n1,1,5,1,true\n2,3,6,1,true\n",
    ),
];

const VALID: [(&str, &str); 24] = [
    (
        "derive",
        r#"{"transforms":{"steps":[{"undirected":{"reduce":"max"},"origin_column":"o"},{"add_loops":{"column":"w","fill":["2"]}},{"remove_loops":true}]}}"#,
    ),
    (
        "inspect",
        r#"{"transforms":{"steps":[{"reverse":true}]},"column":"w"}"#,
    ),
    (
        "get",
        r#"{"transforms":{"steps":[{"edge_type":"","into":"n/l/n","split":{"links":{"start":1,"stop":3},"labels":{"column":"y","negatives":{"stop":2}}}}]},"sample":{"seeds":{"edge_type":"n/to/n","list_edge_type":"n/l/n","all":true,"columns":["y"]},"fanout":[1]}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"ids":[0,1]},"walks":{"edge_types":[""],"steps":3,"per_seed":2,"p":0.5,"q":2,"stay":true,"negatives":1}}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"ids":[0,3]},"page_rank":{"top":[2,1],"alpha":0.2,"epsilon":0.01},"layout":"INDUCED","disjoint":true}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"all":true,"parts":{"count":2},"batch_size":1},"fanout":[1],"revisit":true,"layout":"INDUCED","sort_nodes":true}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"all":true,"drawn":{"by_degrees":[""]},"num_draws":4,"batch_size":2},"layout":"INDUCED","sort_nodes":true,"norms":{"coverage":2,"batch_size":2}}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"ids":[0,1]},"fanout":[2,-1],"replace":true,"layout":"BLOCKS"}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"split":"train_mask","batch_size":2,"shuffle":true},"batch_index":1,"fanout":[3],"layout":"INDUCED","disjoint":true}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"edge_type":"","all":true,"time_column":"t"},"negatives":{"amount":2,"target_time":"born"},"time":{"window":"3"},"fanout":[2,2],"edge_rules":{"":{"weight":"w","time":"t","exclude_links":true}}}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"edge_type":"","ids":[1],"target_ids":[0],"times":["3"]},"fanout":[2],"exclude":"LINKS_AND_REVERSES","reverse_edge_types":{"":""},"mask_reverses":true,"time":{"window":"2","columns":{"n":"born","n/to/n":"t"},"in_nanoseconds":["times"]},"edge_rules":{"":{"split_columns":{"train_mask":"kept"}}}}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"edge_types":["n/to/n","n/new/n"],"id_types":["n/new/n","n/to/n"],"ids":[1,0],"target_ids":[0,1]},"negatives":{"amount":1.5},"fanout":[2],"disjoint":true,"splits":"ALL","edge_rules":{"":{"exclude_links":true}}}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"edge_type":"","ids":[1],"target_ids":[0]},"negatives":{"amount":1,"strict":true},"fanout":[2],"layout":"BIDIRECTIONAL","edge_rules":{"":{"mask":"kept"}}}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"all":true},"fanout":[2,2],"method":"LABOR","transfer_dtypes":{"x":"float16"}}}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"all":true},"fanout":[2,2],"aggregate":{"columns":["x"]}}}"#,
    ),
    (
        "get",
        r#"{"hottest":{"sample":{"seeds":{"all":true,"batch_size":2},"fanout":[2]},"row_bytes":{"n":8},"budget":16}}"#,
    ),
    (
        "get",
        r#"{"read":{"edge_column":"w","range":{"start":1,"stop":5}}}"#,
    ),
    (
        "info",
        r#"{"sample":{"seeds":{"ids":[0,1,2],"batch_size":2},"fanout":[1]}}"#,
    ),
    (
        "prepare",
        r#"{"sample":{"seeds":{"all":true},"fanout":[1],"edge_rules":{"":{"weight":"w"}}}}"#,
    ),
    (
        "supply",
        r#"{"node_type":"n","dtype":"uint8","values":"AQIDBAU="}"#,
    ),
    (
        "get",
        r#"{"sample":{"seeds":{"ids":[1,2]},"fanout":[1],"seed_edges":true,"extras":[{"name":"m","hops":1,"column":"x","neighborhood":{"reduction":"MEAN","keep":true}}]}}"#,
    ),
    (
        "open_table",
        r#"{"job":"j","name":"h","holder":"a","width":16,"dtype":"float16","lease_seconds":0.01}"#,
    ),
    ("lookup", r#"{"original_ids":["3","1"]}"#),
    ("original_ids", r#"{"numbers":[4,0]}"#),
];

static SERVER: LazyLock<(Runtime, Arc<Pipeline>, Flight)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in FILES {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    let (spec, store) = (folder.path().join("graph.toml"), folder.path().join("g"));
    hopfeed_build::build(
        &hopfeed_build::read_spec(&spec).unwrap(),
        &store,
        &Default::default(),
    )
    .unwrap();
    let catalog = Catalog::of([("g", Store::open(&store).unwrap())]);
    // So little memory refuses a request that is merely vast.
    let settings = Settings {
        threads: 1.try_into().unwrap(),
        memory_bytes: 1 << 20,
        index_bytes: 16 << 20,
        table_bytes: 1 << 20,
        scratch_bytes: 0,
        ..Settings::default()
    };
    let pipeline = Pipeline::new(settings).unwrap();
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    (
        runtime,
        pipeline.clone(),
        Flight::new(catalog.into(), pipeline, &[]),
    )
});

async fn call(name: &str, json: Vec<u8>) -> Result<(), Status> {
    let (_, pipeline, flight) = &*SERVER;
    let mut client = FlightServiceClient::new(tower::service_fn(async |request| {
        Ok::<_, Infallible>(flight.call(request, pipeline.open("fuzzer").unwrap()).await)
    }));
    match name {
        "get" => {
            let messages = client.do_get(Ticket::new(json)).await?.into_inner();
            let last = messages.try_collect::<Vec<_>>().await?.pop().unwrap();
            let chunk: proto::Chunk = serde_json::from_slice(&last.app_metadata).unwrap();
            assert!(chunk.footer.is_some());
        }
        "info" => drop(
            client
                .get_flight_info(FlightDescriptor::new_cmd(json))
                .await?,
        ),
        action => drop(client.do_action(Action::new(action, json)).await?),
    }
    Ok(())
}

pub fn try_input(input: &[u8]) -> Result<(), Status> {
    let name = CALLS[usize::from(input[0] - FIRST_CHOICE) % CALLS.len()];
    (SERVER.0.block_on(call(name, input[1..].to_vec()))).inspect_err(|status| {
        let is_refusal = ![Code::Internal, Code::DataLoss, Code::Unknown].contains(&status.code());
        let message = status.message();
        assert!(
            is_refusal && message.starts_with('[') && message.len() < 1024,
            "{status}"
        );
    })
}

pub fn valid_inputs() -> Vec<Vec<u8>> {
    let input = |(name, json): (&str, &str)| {
        let choice = CALLS.iter().position(|&call| call == name).unwrap();
        [&[FIRST_CHOICE + choice as u8], json.as_bytes()].concat()
    };
    VALID.map(input).into()
}
