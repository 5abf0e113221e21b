//! Tables with foreign keys and features, held against a plain reading of their rows.

use std::cmp::Reverse;
use std::fs;
use std::path::Path;

use hopfeed_build::spec::Spec;
use hopfeed_build::{Options, build, read_spec};
use hopfeed_store::frame::{FeatureEntry, Statistics};
use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Topology, verify};
use indexmap::IndexMap;
use serde_json::json;
use tempfile::TempDir;

use crate::graphs::Random;
use crate::groups::Group;
use crate::serving::{Received, settings};

const USERS: u64 = 7;
const FIT_UNTIL: u64 = 70;
const KEPT_TAGS: usize = 9;
const SPEC: &str = "
fit_until = 70
nodes.user = { file = 'users.csv', stypes = {} }

[nodes.post]
file = 'posts.csv'
id = false
time = 'at'
foreign_keys = { user = 'user' }
drop_unknown = true
stypes.score = 'numerical'
stypes.topic = 'categorical'
stypes.tags = { stype = 'multicategorical', separator = '|', max_categories = 9 }
stypes.also = { stype = 'multicategorical', separator = '|', column = 'tags', categories = KNOWN }
stypes.sizes = 'sequence_numerical'
stypes.body = 'text_embedded'
";

struct Post {
    at: u64,
    /// One above the users is dangling.
    user: Option<u64>,
    score: Option<f64>,
    topic: Option<String>,
    tags: Option<Vec<String>>,
    sizes: Vec<f64>,
    body: String,
}

fn posts(seed: u64, count: u64) -> Vec<Post> {
    let mut random = Random::new(seed);
    let spread = random.choose(&[3, 1000, 1 << 40]);
    let post = |_| {
        let mut below = |bound: u64| random.below(bound);
        let number = |draw: u64| (draw as f64 - (spread / 2) as f64) / 8.0;
        Post {
            at: below(100),
            user: (below(5) > 0).then(|| below(USERS + 1)),
            score: (below(9) > 0).then(|| number(below(spread))),
            topic: (below(9) > 0).then(|| format!("c{}", below(count / 3 + 1))),
            tags: (below(4) > 0)
                .then(|| Vec::from_iter((0..=below(4)).map(|_| format!("t{}", below(40))))),
            sizes: Vec::from_iter((0..below(4)).map(|_| number(below(spread)))),
            body: "é".repeat(below(3).pow(6) as usize),
        }
    };
    (0..count).map(post).collect()
}

/// Most of the tags, so that even a table of one row has one of them.
fn known_tags() -> Vec<String> {
    (0..35).map(|tag| format!("t{tag}")).collect()
}

fn save(posts: &[Post], folder: &Path) -> Spec {
    let cell = |value: Option<String>| value.unwrap_or_default();
    let mut lines = vec!["at,user,score,topic,tags,sizes,body".to_owned()];
    for post in posts {
        let cells = [
            post.at.to_string(),
            cell(post.user.map(|user| format!("u{user}"))),
            cell(post.score.map(|score| score.to_string())),
            cell(post.topic.clone()),
            cell(post.tags.as_ref().map(|tags| tags.join("|"))),
            format!("\"{:?}\"", post.sizes),
            post.body.clone(),
        ];
        lines.push(cells.join(","));
    }
    let users = String::from_iter((0..USERS).map(|user| format!("u{user}\n")));
    fs::write(folder.join("users.csv"), format!("id\n{users}")).unwrap();
    fs::write(folder.join("posts.csv"), lines.join("\n")).unwrap();
    let known = known_tags();
    fs::write(
        folder.join("graph.toml"),
        SPEC.replace("KNOWN", &format!("{known:?}")),
    )
    .unwrap();
    read_spec(&folder.join("graph.toml")).unwrap()
}

/// A small table that goes through every stage of a frame.
pub fn small_spec(folder: &Path) -> Spec {
    save(&posts(0, 30), folder)
}

fn built(spec: &Spec, partitions: usize, memory: u64) -> (TempDir, Manifest) {
    let (store, threads) = (TempDir::new().unwrap(), 2.try_into().ok());
    let options = Options {
        partitions,
        memory,
        threads,
        ..Options::default()
    };
    build(spec, store.path(), &options).unwrap();
    let manifest = Manifest::clone(&verify(store.path()).unwrap().manifest);
    (store, manifest)
}

fn feature<'a>(manifest: &'a Manifest, name: &str) -> &'a FeatureEntry {
    let frames = (manifest.node_types[1].columns.iter()).flat_map(|of| &of.frame);
    (frames.flat_map(|of| &of.features))
        .find(|of| of.name == name)
        .unwrap()
}

fn distinct(names: &[String]) -> Vec<&String> {
    indexmap::IndexSet::<_>::from_iter(names)
        .into_iter()
        .collect()
}

/// By count, and then by first appearance.
fn vocabulary<'a>(names: impl Iterator<Item = &'a String>) -> (Vec<String>, Vec<u64>) {
    let mut counts = IndexMap::<String, u64>::new();
    names.for_each(|name| *counts.entry(name.clone()).or_default() += 1);
    counts.sort_by_cached_key(|_, count| Reverse(*count));
    counts.into_iter().unzip()
}

fn check_numbers(found: &FeatureEntry, mut numbers: Vec<f64>) {
    numbers.sort_by(f64::total_cmp);
    let Some(Statistics::Numbers {
        mean,
        std,
        quantiles,
    }) = &found.statistics
    else {
        return assert!(numbers.is_empty());
    };
    let count = numbers.len() as f64;
    let average = numbers.iter().sum::<f64>() / count;
    let variance = numbers.iter().map(|of| (of - average).powi(2)).sum::<f64>() / count;
    assert!((mean.0 - average).abs() <= 1e-9 * variance.sqrt());
    assert!((std.0 - variance.sqrt()).abs() <= 1e-9 * variance.sqrt());
    for (quarter, found) in quantiles.iter().enumerate() {
        let place = (count - 1.0) * quarter as f64 / 4.0;
        let [below, above] = [place.floor(), place.ceil()].map(|at| numbers[at as usize]);
        assert_eq!(found.0, below + (above - below) * place.fract());
    }
}

fn categories(found: &FeatureEntry) -> (Vec<String>, Vec<u64>) {
    match found.statistics.clone() {
        Some(Statistics::Categories { names, counts, .. }) => (names, counts),
        other => panic!("{other:?}"),
    }
}

#[test]
fn statistics_are_those_of_the_fitted_rows_at_any_memory() {
    for (seed, count) in (0..9).zip([1, 2, 5, 60, 700, 700, 4000, 4000, 4000]) {
        let (posts, inputs) = (posts(seed, count), TempDir::new().unwrap());
        let mut spec = save(&posts, inputs.path());
        // Most of so few keys may dangle.
        spec.nodes[1].drop_unknown = count > 10;
        spec.nodes[1].foreign_keys.retain(|_, _| count > 10);
        let (_, manifest) = built(&spec, 2, 1 << 30);
        assert_eq!(built(&spec, 2, 40_000).1, manifest, "seed {seed}");

        let fitted = || posts.iter().filter(|post| post.at <= FIT_UNTIL);
        let [score, sizes, topic, tags] =
            ["score", "sizes", "topic", "tags"].map(|name| feature(&manifest, name));
        check_numbers(score, fitted().filter_map(|of| of.score).collect());
        check_numbers(sizes, fitted().flat_map(|of| of.sizes.clone()).collect());
        assert_eq!(
            categories(topic),
            vocabulary(fitted().flat_map(|of| &of.topic))
        );
        let cells = fitted().flat_map(|of| &of.tags);
        let (mut names, mut counts) = vocabulary(cells.flat_map(|tags| distinct(tags)));
        names.truncate(KEPT_TAGS);
        counts.truncate(KEPT_TAGS);
        assert_eq!(categories(tags), (names, counts));

        let count = |holds: fn(&Post) -> bool| posts.iter().filter(|of| holds(of)).count() as u64;
        assert_eq!(score.num_missing, count(|post| post.score.is_none()));
        assert_eq!(tags.num_missing, count(|post| post.tags.is_none()));
        if let Some(edges) = manifest.edge_types.first() {
            let keys = edges.foreign_key.unwrap();
            assert_eq!(keys.num_null, count(|post| post.user.is_none()));
            assert_eq!(keys.num_dangling, count(|post| post.user == Some(USERS)));
        }
    }
}

fn lists<T: bytemuck::Pod>(reply: &Received, name: &str) -> Vec<Vec<T>> {
    let values: Vec<T> = reply.get(&format!("post/{name}"));
    let offsets: Vec<i64> = reply.get(&format!("post/offsets/{name}"));
    assert_eq!(offsets.last(), Some(&(values.len() as i64)));
    let list = |ends: &[i64]| values[ends[0] as usize..ends[1] as usize].to_vec();
    offsets.windows(2).map(list).collect()
}

#[test]
fn batches_hold_the_rows_of_the_table_in_any_chunks_and_on_shards() {
    let (posts, inputs) = (posts(3, 900), TempDir::new().unwrap());
    let (store, manifest) = built(&save(&posts, inputs.path()), 5, 60_000);
    let (topics, tags) = (
        categories(feature(&manifest, "topic")).0,
        categories(feature(&manifest, "tags")).0,
    );
    let code =
        |names: &[String], name: &String| Some(names.iter().position(|of| of == name)? as i32);
    let codes = |names: &[String], post: &Post| match &post.tags {
        Some(own) => Vec::from_iter(distinct(own).into_iter().filter_map(|tag| code(names, tag))),
        None => vec![-1],
    };
    let shards = [
        (Topology::Own, 0),
        (Topology::Own, 4000),
        (Topology::Whole, 0),
    ];
    for chunk_bytes in [100, 1 << 20] {
        let group = Group::of_store(store.path(), &shards, settings(2, chunk_bytes));
        let request =
            json!({"sample": {"seeds": {"node_type": "user", "ids": [5, 0, 2]}, "fanout": [-1]}});
        let reply = group.single.get(&request).unwrap();
        let numbers: Vec<u32> = reply.get("post/n_id");
        let rows = || numbers.iter().map(|&number| &posts[number as usize]);
        let is_asked = |post: &&Post| [5, 0, 2].map(Some).contains(&post.user);
        assert_eq!(
            rows().filter(is_asked).count(),
            posts.iter().filter(is_asked).count()
        );

        let scores = rows().map(|post| (post.score.unwrap_or(f64::NAN) as f32).to_bits());
        assert_eq!(
            reply.get::<u32>("post/tf.numerical"),
            Vec::from_iter(scores)
        );
        let topic = |post: &Post| post.topic.as_ref().and_then(|name| code(&topics, name));
        let expected = Vec::from_iter(rows().map(|post| topic(post).unwrap_or(-1)));
        assert_eq!(reply.get::<i32>("post/tf.categorical"), expected);
        let cells = rows().flat_map(|post| [codes(&known_tags(), post), codes(&tags, post)]);
        assert_eq!(
            lists::<i32>(&reply, "tf.multicategorical"),
            Vec::from_iter(cells)
        );
        let sizes = rows().map(|post| Vec::from_iter(post.sizes.iter().map(|&of| of as f32)));
        assert_eq!(
            lists::<f32>(&reply, "tf.sequence_numerical"),
            Vec::from_iter(sizes)
        );
        let bodies = rows().map(|post| post.body.as_bytes());
        assert_eq!(lists::<u8>(&reply, "tf.text.body"), Vec::from_iter(bodies));
        assert_eq!(reply.get::<f32>("user/tf.numerical"), [1.0; 3]);
        for shard in &group.shards {
            assert_eq!(shard.get(&request).unwrap(), reply);
        }

        let none = json!({"read": {"node_column": "tf.text.body", "ids": []}});
        assert!(lists::<u8>(&group.single.get(&none).unwrap(), "tf.text.body").is_empty());
        let mut summed = request.clone();
        summed["sample"]["aggregate"] = json!({"columns": ["tf.multicategorical"]});
        let refusal = group.single.get(&summed).unwrap_err();
        assert!(
            refusal.message().contains("lists of any length"),
            "{refusal}"
        );
    }
}

#[test]
fn a_digest_covers_the_vocabulary_and_not_the_partitions() {
    let (mut posts, inputs) = (posts(1, 60), TempDir::new().unwrap());
    let digests = |posts: &[Post], partitions: usize| {
        let (_, manifest) = built(&save(posts, inputs.path()), partitions, 1 << 30);
        let columns = manifest.node_types[1].columns.iter();
        IndexMap::<_, _>::from_iter(columns.map(|of| (of.name.clone(), of.digest.clone())))
    };
    let before = digests(&posts, 1);
    assert_eq!(digests(&posts, 7), before);
    (posts.iter_mut().flat_map(|post| &mut post.topic)).for_each(|topic| topic.push('!'));
    let after = digests(&posts, 1);
    let changed = before.keys().filter(|name| before[*name] != after[*name]);
    assert!(changed.eq(["tf.categorical"]));
}
