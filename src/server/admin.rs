//! The gRPC services for operators: metrics and reflection.

use std::sync::Arc;

use generated::admin_server::{Admin, AdminServer};
use generated::{MetricSample, MetricsReply, MetricsRequest};
use hopfeed_engine::metrics::Metrics;
use hopfeed_engine::pipeline::{Pipeline, ServerState};
use prometheus::proto::{Metric, MetricFamily, MetricType};
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_reflection::server::Builder;

/// The types and the service of `admin.proto`.
#[allow(clippy::all)]
pub mod generated {
    include!(concat!(env!("OUT_DIR"), "/hopfeed.v1.rs"));
}

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

struct AdminServices(Arc<Pipeline>);

pub(super) fn services(pipeline: Arc<Pipeline>) -> Routes {
    let reflection = || {
        Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    // Many tools know only the older version.
    Routes::new(AdminServer::new(AdminServices(pipeline)))
        .add_service(reflection().build_v1().expect("the descriptors are valid"))
        .add_service(
            reflection()
                .build_v1alpha()
                .expect("the descriptors are valid"),
        )
}

pub(super) fn current(pipeline: &Pipeline) -> &Metrics {
    let (
        metrics,
        ServerState {
            indexes, tables, ..
        },
    ) = (&pipeline.metrics, pipeline.state());
    metrics.index_memory.set(indexes.bytes() as i64);
    metrics.tables.set(tables.count() as i64);
    metrics.table_memory.set(tables.memory.used() as i64);
    metrics.scratch.set(indexes.scratch.used() as i64);
    metrics
}

#[tonic::async_trait]
impl Admin for AdminServices {
    async fn metrics(&self, _: Request<MetricsRequest>) -> Result<Response<MetricsReply>, Status> {
        let families = current(&self.0).gather();
        let samples = (families.iter())
            .flat_map(|family| {
                family
                    .get_metric()
                    .iter()
                    .flat_map(|of| samples(family, of))
            })
            .collect();
        Ok(Response::new(MetricsReply { samples }))
    }
}

fn samples(family: &MetricFamily, metric: &Metric) -> Vec<MetricSample> {
    let sample = |suffix: &str, value: f64| MetricSample {
        name: format!("{}{suffix}", family.name()),
        labels: (metric.get_label().iter())
            .map(|label| (label.name().into(), label.value().into()))
            .collect(),
        value: Some(value),
    };
    match family.get_field_type() {
        MetricType::COUNTER => vec![sample("", metric.get_counter().get_value())],
        MetricType::HISTOGRAM => {
            let histogram = metric.get_histogram();
            let count = histogram.get_sample_count();
            let finite = (histogram.get_bucket().iter())
                .map(|bucket| (bucket.upper_bound().to_string(), bucket.cumulative_count()));
            let buckets = finite
                .chain([("+Inf".into(), count)])
                .map(|(bound, count)| {
                    let mut bucket = sample("_bucket", count as f64);
                    bucket.labels.insert("le".into(), bound);
                    bucket
                });
            let totals = [
                sample("_sum", histogram.get_sample_sum()),
                sample("_count", count as f64),
            ];
            buckets.chain(totals).collect()
        }
        _ => vec![sample("", metric.get_gauge().get_value())],
    }
}
