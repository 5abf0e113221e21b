//! Writable tables, through a stock Flight client.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use arrow_array::{
    ArrayRef, FixedSizeListArray, Float16Array, Float32Array, Int64Array, RecordBatch, UInt16Array,
};
use arrow_flight::utils::batches_to_flight_data;
use arrow_flight::{FlightData, FlightDescriptor};
use arrow_schema::Field;
use half::{bf16, f16};
use hopfeed_engine::Catalog;
use hopfeed_engine::pipeline::Settings;
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::bad_requests::assert_refused;
use crate::graphs::{Random, plain, star};
use crate::serving::{Served, eventually, settings};

/// A table as one holder has it.
pub struct Held<'a> {
    served: &'a Served,
    pub id: String,
    request: Value,
    answer: Value,
    sequence: u64,
}

fn merged(mut base: Value, fields: Value) -> Value {
    (base.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
    base
}

fn record_batch(nodes: &[i64], values: ArrayRef) -> RecordBatch {
    let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    let width = (values.len() / nodes.len()) as i32;
    let rows = FixedSizeListArray::new(item, width, values, None);
    let nodes: ArrayRef = Arc::new(Int64Array::from(nodes.to_vec()));
    RecordBatch::try_from_iter([("n_id", nodes), ("rows", Arc::new(rows))]).unwrap()
}

fn singles(nodes: &[i64], rows: &[f32]) -> RecordBatch {
    record_batch(nodes, Arc::new(Float32Array::from(rows.to_vec())))
}

impl<'a> Held<'a> {
    pub fn open(served: &'a Served, fields: Value) -> Result<Self, Status> {
        let usual = json!({"job": "j", "name": "h", "holder": "a", "width": 2});
        let request = merged(usual, fields);
        let answer = served.act("open_table", &request)?;
        Ok(Self {
            served,
            id: answer["table"].as_str().unwrap_or_default().into(),
            request,
            answer,
            sequence: 0,
        })
    }

    pub fn write(&mut self, nodes: &[i64], rows: &[f32]) -> Result<Value, Status> {
        let values = rows.iter().copied();
        let values: ArrayRef = match self.request["dtype"].as_str() {
            Some("float16") => Arc::new(Float16Array::from_iter_values(values.map(f16::from_f32))),
            Some("bfloat16") => {
                let bits = values.map(|value| bf16::from_f32(value).to_bits());
                Arc::new(UInt16Array::from_iter_values(bits))
            }
            _ => Arc::new(Float32Array::from_iter_values(values)),
        };
        self.put(self.messages(&[record_batch(nodes, values)], json!({})))
    }

    /// Of the next write, unless `fields` say otherwise.
    fn messages(&self, batches: &[RecordBatch], fields: Value) -> Vec<FlightData> {
        let usual = json!({
            "table": self.id,
            "holder": self.request["holder"],
            "sequence": self.sequence + 1,
            "num_rows": batches.iter().map(RecordBatch::num_rows).sum::<usize>(),
        });
        let mut messages = batches_to_flight_data(&batches[0].schema(), batches).unwrap();
        let command = merged(usual, fields).to_string();
        messages[0].flight_descriptor = Some(FlightDescriptor::new_cmd(command));
        messages
    }

    fn put(&mut self, messages: Vec<FlightData>) -> Result<Value, Status> {
        let answer = self.served.runtime.block_on(async {
            let (mut client, messages) =
                (self.served.client.clone(), futures::stream::iter(messages));
            client.do_put(messages).await?.into_inner().message().await
        })?;
        self.sequence += 1;
        Ok(serde_json::from_slice(&answer.unwrap().app_metadata).unwrap())
    }

    fn read(&self, nodes: &[u32]) -> Result<Vec<f32>, Status> {
        let read = json!({"read": {"table": self.id, "ids": nodes}});
        Ok(self.served.get(&read)?.get("node/rows"))
    }

    fn close(&self) {
        let hold = json!({"table": self.id, "holder": self.request["holder"]});
        self.served.act("close_table", &hold).unwrap();
    }
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Status>, code: Code, cause: &str) {
    let status = outcome.map(drop).unwrap_err();
    let is_right = status.code() == code && status.message().contains(cause);
    assert!(is_right, "wanted {cause}: {status}");
}

#[test]
fn a_table_is_its_jobs_alone_and_lasts_until_its_last_holder_closes_it() {
    let served = Served::graph(&star(3));
    let open = |fields| Held::open(&served, fields);
    assert_eq!(open(json!({"only_find": true})).unwrap().id, "");
    let (mut first, second) = (
        open(json!({})).unwrap(),
        open(json!({"holder": "b"})).unwrap(),
    );
    assert_eq!(
        [&first.answer["is_new"], &second.answer["is_new"]],
        [&json!(true), &Value::Null]
    );
    assert_eq!(open(json!({"only_find": true})).unwrap().id, first.id);
    first
        .write(&[2, 0, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
        .unwrap();
    assert_eq!(
        second.read(&[0, 1, 2]).unwrap(),
        [3.0, 4.0, 0.0, 0.0, 5.0, 6.0]
    );
    for other in [json!({"job": "k"}), json!({"name": "i"})] {
        let other = open(other).unwrap();
        assert_eq!(other.read(&[0]).unwrap(), [0.0; 2]);
        other.close();
    }
    for differing in [json!({"width": 3}), json!({"dtype": "float16"})] {
        assert_fails(open(differing), Code::InvalidArgument, "2 float32 values");
    }

    open(json!({})).unwrap().close();
    first.close();
    assert_fails(
        first.write(&[0], &[0.0; 2]),
        Code::InvalidArgument,
        "holder",
    );
    assert_eq!(second.read(&[0]).unwrap(), [3.0, 4.0]);
    second.close();
    assert_eq!(
        served.metric("tables", "") + served.metric("table_memory_bytes", ""),
        0.0
    );
    assert_ne!(open(json!({})).unwrap().id, first.id);
    assert_fails(
        second.read(&[0]),
        Code::NotFound,
        "lost table: it was closed",
    );

    let restarted = Served::graph(&star(3));
    let read = json!({"read": {"table": first.id}});
    assert_refused(
        &restarted,
        &read,
        Code::NotFound,
        "lost table: this is not the server",
    );
}

#[test]
fn a_table_is_of_one_graph() {
    let stores = ["g", "other"].map(|name| (name, star(3).to_store(1)));
    let served = Served::catalog(Catalog::of(stores), Settings::default());
    let [own, other] =
        ["g", "other"].map(|graph| Held::open(&served, json!({"graph": graph})).unwrap());
    assert_ne!(own.id, other.id);
    let read = json!({"graph": "other", "read": {"table": own.id}});
    assert_refused(&served, &read, Code::InvalidArgument, "another graph");
}

#[test]
fn a_table_whose_lease_runs_out_is_freed_and_lost() {
    let served = Served::graph(&star(3));
    let mut short = Held::open(&served, json!({"lease_seconds": 0.05})).unwrap();
    let long = Held::open(&served, json!({"name": "long", "lease_seconds": 1e9})).unwrap();
    assert_eq!(long.answer["lease_seconds"], 3600.0);
    eventually(|| served.metric("table_memory_bytes", "") == 4.0 * 16.0);
    let renew = |table: &Held| served.act("renew_table", &json!({"table": table.id}));
    assert_fails(renew(&short), Code::NotFound, "lost table");
    assert_fails(short.write(&[0], &[1.0; 2]), Code::NotFound, "lost table");
    renew(&long).unwrap();
}

#[test]
fn tables_go_to_scratch_past_their_memory_and_are_refused_past_that() {
    let scratch = tempfile::tempdir().unwrap();
    let settings = Settings {
        table_bytes: 20_000,
        scratch_bytes: 20_000,
        scratch: scratch.path().into(),
        ..Settings::default()
    };
    let served = Served::store(star(999).to_store(1), settings);
    let open = |name: &str| Held::open(&served, json!({"name": name}));
    let (in_memory, mut on_disk) = (open("a").unwrap(), open("b").unwrap());
    assert_eq!(
        [&in_memory, &on_disk].map(|of| of.answer["is_on_disk"] == true),
        [false, true]
    );
    assert_eq!(served.metric("scratch_bytes", ""), 16_000.0);
    assert_fails(open("c"), Code::ResourceExhausted, "--scratch-size");
    on_disk.write(&[999], &[1.0, 2.0]).unwrap();
    assert_eq!(on_disk.read(&[999, 0]).unwrap(), [1.0, 2.0, 0.0, 0.0]);
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);

    on_disk.close();
    scratch.close().unwrap();
    assert_fails(open("c"), Code::ResourceExhausted, "its --scratch");
    assert_eq!(served.metric("scratch_bytes", ""), 0.0);
}

#[test]
fn a_repeated_or_late_write_never_overwrites_a_newer_one() {
    let served = Served::graph(&star(3));
    let [mut slow, mut other] =
        ["a", "b"].map(|holder| Held::open(&served, json!({"holder": holder})).unwrap());
    let first = slow.messages(&[singles(&[0, 1], &[1.0; 4])], json!({}));
    assert_eq!(slow.put(first.clone()).unwrap(), json!({}));
    other.write(&[0], &[2.0; 2]).unwrap();
    assert_eq!(slow.put(first).unwrap(), json!({"is_repeat": true}));
    assert_eq!(slow.read(&[0, 1]).unwrap(), [2.0, 2.0, 1.0, 1.0]);

    // Its first try never arrived. It still comes after its own holder's earlier write.
    let late = slow.messages(
        &[singles(&[0, 1, 2], &[3.0; 6])],
        json!({"age_seconds": 60}),
    );
    assert_eq!(slow.put(late).unwrap(), json!({"num_outdated": "1"}));
    assert_eq!(
        slow.read(&[0, 1, 2]).unwrap(),
        [2.0, 2.0, 3.0, 3.0, 3.0, 3.0]
    );
}

#[test]
fn a_bad_write_is_refused_whole() {
    use Code::{InvalidArgument, OutOfRange, ResourceExhausted};
    let settings = Settings {
        memory_bytes: 1 << 20,
        ..Settings::default()
    };
    let served = Served::store(star(3).to_store(1), settings);
    let mut table = Held::open(&served, json!({})).unwrap();
    let good = || singles(&[0], &[1.0; 2]);
    let after_good = |bad| table.messages(&[good(), bad], json!({}));
    let alone = |bad| table.messages(&[bad], json!({}));
    let with_null = Arc::new(Float32Array::from(vec![Some(1.0), None]));
    let mut cut_short = after_good(good());
    cut_short[2].data_body.truncate(4);
    let cases = [
        (alone(singles(&[0], &[1.0; 3])), InvalidArgument, "3 values"),
        (
            alone(record_batch(&[0], Arc::new(UInt16Array::from(vec![1, 1])))),
            InvalidArgument,
            "UInt16",
        ),
        (
            alone(good().project(&[1, 0]).unwrap()),
            InvalidArgument,
            "`n_id`",
        ),
        (after_good(singles(&[4], &[1.0; 2])), OutOfRange, "[4]"),
        (after_good(singles(&[-1], &[1.0; 2])), OutOfRange, "[-1]"),
        (
            after_good(record_batch(&[1], with_null)),
            InvalidArgument,
            "nulls",
        ),
        (
            after_good(good())[..2].to_vec(),
            InvalidArgument,
            "send it whole",
        ),
        (cut_short, InvalidArgument, "no Arrow stream"),
        (
            after_good(good())[1..].to_vec(),
            InvalidArgument,
            "descriptor",
        ),
        (
            table.messages(&[good()], json!({"sequence": 0})),
            InvalidArgument,
            "`sequence`",
        ),
        (
            table.messages(&[good()], json!({"age_seconds": -1})),
            InvalidArgument,
            "`age_seconds`",
        ),
        (
            after_good(singles(&[1; 20_000], &[1.0; 40_000])),
            ResourceExhausted,
            "share",
        ),
    ];
    for (messages, code, cause) in cases {
        assert_fails(table.put(messages), code, cause);
        assert_eq!(table.read(&[0, 1, 2, 3]).unwrap(), [0.0; 8], "{cause}");
    }
    assert_eq!(table.write(&[0], &[1.0; 2]).unwrap(), json!({}));
}

#[test]
fn a_damaged_write_is_never_the_servers_fault() {
    let served = Served::graph(&star(3));
    let (mut table, random) = (Held::open(&served, json!({})).unwrap(), &mut Random::new(3));
    let mut refused = 0;
    for _ in 0..600 {
        let mut messages = table.messages(&[singles(&[0, 3], &[1.0; 4])], json!({}));
        let header = &mut messages[random.below(2) as usize].data_header;
        let mut bytes = header.to_vec();
        bytes[random.below(header.len() as u64) as usize] = random.choose(&[0, 1, 7, 128, 255]);
        *header = bytes.into();
        if let Err(status) = table.put(messages) {
            assert_ne!(status.code(), Code::Internal, "{status}");
            refused += 1;
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn bad_tables_are_refused() {
    let served = Served::graph(&plain(0, &[]));
    for (fields, cause) in [
        (json!({"width": 0}), "`width`"),
        (json!({"width": 1 << 25}), "`width`"),
        (json!({"dtype": "int8"}), "float16"),
        (json!({"job": ""}), "`job`"),
        (json!({"holder": "h".repeat(257)}), "`holder`"),
        (json!({"lease_seconds": "NaN"}), "`lease_seconds`"),
    ] {
        assert_fails(Held::open(&served, fields), Code::InvalidArgument, cause);
    }
    let empty = Held::open(&served, json!({})).unwrap();
    assert!(empty.read(&[]).unwrap().is_empty());
    assert_fails(empty.read(&[0]), Code::OutOfRange, "[0]");
}

#[test]
fn a_batch_sees_each_table_in_one_state_while_others_write() {
    const NODES: usize = 3_000;
    let served = Served::store(star(NODES as u32 - 1).to_store(1), settings(3, 2_000));
    let tables = ["a", "b"].map(|name| Held::open(&served, json!({"name": name})).unwrap());
    let (ids, is_over) = (
        tables.each_ref().map(|of| of.id.clone()),
        AtomicBool::new(false),
    );
    let read = |order: [&String; 2]| {
        let extras = order.map(|id| {
            let mean = json!({"name": format!("mean {id}"), "table": id, "neighborhood": {"reduction": "MEAN"}});
            [json!({"name": id, "table": id, "hops": 1}), mean]
        });
        let sample = json!({"seeds": {"ids": [0]}, "fanout": [-1], "extras": extras.concat()});
        let batch = served.get(&json!({"sample": sample})).unwrap();
        order.map(|id| {
            let mean = batch.get::<f32>(&format!("node/extra/mean {id}"))[0];
            assert_eq!(
                batch.get::<f32>(&format!("node/extra/{id}")),
                [mean; 2 * NODES]
            );
            mean
        })
    };
    thread::scope(|scope| {
        for mut table in tables {
            let is_over = &is_over;
            scope.spawn(move || {
                let nodes = Vec::from_iter(0..NODES as i64);
                for value in (0..2_000).take_while(|_| !is_over.load(Relaxed)) {
                    table.write(&nodes, &[value as f32; 2 * NODES]).unwrap();
                    thread::sleep(Duration::from_millis(1));
                }
            });
        }
        let readers = [[&ids[0], &ids[1]], [&ids[1], &ids[0]]].map(|order| {
            scope.spawn(move || eventually(|| read(order).iter().all(|&value| value > 50.0)))
        });
        let outcomes = readers.map(|reader| reader.join());
        is_over.store(true, Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
}
