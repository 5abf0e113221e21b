//! A server takes up a store's versions, and a request stays on the one that it pins.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopfeed_build::{Append, Options, compact};
use hopfeed_engine::pipeline::Settings;
use hopfeed_engine::{Catalog, Origin, Versions};
use hopfeed_store::Store;
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::graphs::{plain, star};
use crate::growing::{append_tables, node_table};
use crate::serving::{Served, eventually};

fn serve(store: &Path) -> (Served, Arc<Versions>) {
    let origin = store.to_owned();
    let versions = Versions::new(origin.open(None).unwrap(), Some(Box::new(origin)), None);
    let catalog = Catalog([("g".into(), versions.clone())].into());
    (Served::catalog(catalog, Settings::default()), versions)
}

fn add_node(store: &Path, node: u32) {
    let tables = vec![(
        "node".into(),
        node_table(&plain(20, &[]).node_types[0], &[node]),
    )];
    append_tables(store, &tables, Append::default(), &Options::default()).unwrap();
}

fn all_nodes(version: u64, digests: &Value) -> Value {
    json!({"version": version, "digests": digests, "sample": {"seeds": {"all": true}, "fanout": [1]}})
}

fn count(served: &Served, request: &Value) -> u64 {
    served.get(request).unwrap().shape("node/n_id")[0]
}

#[test]
fn a_request_without_a_pin_follows_the_store() {
    let store = TempDir::new().unwrap();
    star(2).write(store.path(), 1);
    let ((mut served, versions), newest) = (serve(store.path()), all_nodes(0, &json!({})));
    add_node(store.path(), 3);
    assert_eq!(count(&served, &newest), 3);
    assert_eq!(served.act("describe", &json!({})).unwrap()["version"], "2");
    assert_eq!(count(&served, &newest), 4);
    let runtime = served.runtime.handle().clone();
    let _entered = runtime.enter();
    served.server.reload_every(
        Duration::from_millis(5),
        &Catalog([("g".into(), versions)].into()),
    );
    drop(_entered);
    add_node(store.path(), 4);
    eventually(|| count(&served, &newest) == 5);
}

#[test]
fn a_pin_outlasts_appends_compactions_and_a_restart_until_its_version_is_dropped() {
    let store = TempDir::new().unwrap();
    star(2).write(store.path(), 1);
    let (served, _) = serve(store.path());
    add_node(store.path(), 3);
    let pinned = all_nodes(2, &json!(*Store::open(store.path()).unwrap().digests));
    let batch = served.get(&pinned).unwrap();
    assert_eq!(batch.shape("node/n_id"), [4]);
    (4..7).for_each(|node| add_node(store.path(), node));
    compact(store.path(), None, &Options::default()).unwrap();
    assert!(serve(store.path()).0.get(&pinned).unwrap() == batch);

    compact(store.path(), Some(3), &Options::default()).unwrap();
    served.act("describe", &json!({})).unwrap();
    assert!(served.get(&pinned).unwrap() == batch);
    for error in [
        serve(store.path()).0.get(&pinned),
        served.get(&all_nodes(2, &json!({}))),
    ]
    .map(Result::unwrap_err)
    {
        assert_eq!(error.code(), Code::FailedPrecondition);
        assert!(error.message().contains("3 to 5"), "{error}");
    }
}

#[test]
fn a_store_that_cannot_be_read_leaves_the_open_version_serving() {
    let store = TempDir::new().unwrap();
    star(2).write(store.path(), 1);
    let (served, versions) = serve(store.path());
    add_node(store.path(), 3);
    let segment = store
        .path()
        .join(&Store::open(store.path()).unwrap().manifest.segments[0].path);
    std::fs::rename(&segment, store.path().join("aside")).unwrap();
    let _ = versions.reload();
    assert_eq!(count(&served, &all_nodes(0, &json!({}))), 3);
    std::fs::rename(store.path().join("aside"), &segment).unwrap();
    let _ = versions.reload();
    assert_eq!(count(&served, &all_nodes(0, &json!({}))), 4);
}

#[test]
fn an_earlier_version_stays_open_for_as_long_as_its_views_may_need_it() {
    let store = TempDir::new().unwrap();
    star(2).write(store.path(), 1);
    let (served, versions) = serve(store.path());
    let open_after = |minutes: u64| {
        // A call lets go of its version a moment after its reply.
        eventually(|| (versions.held().iter()).all(|graph| Arc::strong_count(graph) == 2));
        versions.close_idle(Instant::now() + Duration::from_secs(60 * minutes));
        Vec::from_iter(versions.held().iter().map(|graph| graph.manifest.version))
    };
    let first = all_nodes(1, &json!(*Store::open(store.path()).unwrap().digests));
    assert_eq!(count(&served, &first), 3);
    for node in [3, 4] {
        add_node(store.path(), node);
        versions.reload().unwrap();
    }
    // No request has used the second.
    assert_eq!(open_after(9), [3, 1]);
    assert_eq!(open_after(11), [3]);
    assert_eq!(count(&served, &first), 3);

    // Now that the store has dropped it, closing it would end its views.
    compact(store.path(), Some(1), &Options::default()).unwrap();
    versions.reload().unwrap();
    assert_eq!(open_after(59), [3, 1]);
    assert_eq!(count(&served, &first), 3);
    assert_eq!(open_after(61), [3]);
    assert_eq!(
        served.get(&first).unwrap_err().code(),
        Code::FailedPrecondition
    );
}
