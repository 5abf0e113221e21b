//! What a column holds, for a person: its missing values, its range and its features.

use hopfeed_proto::{ColumnInfo, FeatureInfo};
use hopfeed_schema::{SECOND, format_seconds};

const NAMES_SHOWN: usize = 10;

/// The first of some classes or categories.
pub fn some_names(names: &[String]) -> String {
    let more = if names.len() > NAMES_SHOWN {
        " ..."
    } else {
        ""
    };
    format!("{:?}{more}", &names[..names.len().min(NAMES_SHOWN)])
}

fn missing(count: u64, rows: u64) -> String {
    format!(
        "{count} null ({:.1}%)",
        100.0 * count as f64 / rows.max(1) as f64
    )
}

/// Six digits, which is about what a float32 has.
fn rounded(number: f64) -> String {
    let short: f64 = format!("{number:.5e}").parse().unwrap_or(number);
    format!("{short:?}").trim_end_matches(".0").into()
}

/// What follows a column's shape. It is empty, or starts with a comma.
pub fn of_values(column: &ColumnInfo, rows: u64) -> String {
    let shown = |value: &String| match value.parse::<i64>() {
        Ok(time) if column.is_timestamp => format_seconds(time.div_euclid(SECOND)),
        Ok(time) if column.is_seconds => format_seconds(time),
        _ if column.dtype.contains("float") => value.parse().map_or(String::new(), rounded),
        _ => value.escape_debug().to_string(),
    };
    let range = match &column.range[..] {
        [least, most] => format!(", from {} to {}", shown(least), shown(most)),
        _ => String::new(),
    };
    match column.num_missing {
        0 => range,
        count => format!(", {}{range}", missing(count, rows)),
    }
}

pub fn of_feature(feature: &FeatureInfo, rows: u64) -> String {
    let fitted = match (&feature.quantiles[..], &feature.times[..]) {
        ([least, .., most], _) => {
            let [least, most, mean, std] =
                [*least, *most, feature.mean(), feature.std()].map(rounded);
            format!(", from {least} to {most}, mean {mean}, deviation {std}")
        }
        (_, &[oldest, .., newest]) => {
            format!(
                ", from {} to {}",
                format_seconds(oldest),
                format_seconds(newest)
            )
        }
        _ if feature.category_type.is_empty() => String::new(),
        _ => {
            let names = &feature.categories;
            format!(", {} categories: {}", names.len(), some_names(names))
        }
    };
    let name = feature.name.escape_debug().to_string();
    format!("{name:<12} {}{fitted}", missing(feature.num_missing, rows))
}
