//! Keyed randomness, permutations, and the order of numbers of any dtype.

use std::collections::HashMap;

use hopfeed_store::{Dtype, Key, Number, Permutation, Purpose};

#[test]
fn keys_are_splitmix64() {
    // The generator's first outputs from a state of zero.
    assert_eq!(Key::mixed(&[0]), 0xe220_a839_7b1d_cdaf);
    assert_eq!(Key::mixed(&[1]), 0x6e78_9e6a_a1b9_65f4);
}

fn order(seed: u64, len: u64) -> Vec<u64> {
    let permutation = Permutation::new(Key::new(Purpose::Shuffle).with(seed), len);
    (0..len).map(|index| permutation.at(index)).collect()
}

#[test]
fn a_permutation_visits_every_index_once() {
    for len in (0..130).chain([9_999, 10_000, 10_001]) {
        let mut seen = order(len, len);
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..len), "length {len}");
    }
}

#[test]
fn all_orders_of_four_are_equally_likely() {
    let mut counts = HashMap::new();
    for seed in 0..48_000 {
        *counts.entry(order(seed, 4)).or_insert(0.0) += 1.0;
    }
    assert_eq!(counts.len(), 24);
    let chi_squared: f64 = (counts.values())
        .map(|count: &f64| (count - 2000.0).powi(2) / 2000.0)
        .sum();
    // The 99.99th percentile at 23 degrees of freedom is 57.
    assert!(chi_squared < 57.0, "{chi_squared}");
}

#[test]
fn bounds_are_exact_between_integers_and_floats() {
    let passes = |dtype: Dtype, value: &str, bound: &str| {
        let mut bytes = Vec::new();
        dtype.append(value.parse().unwrap(), &mut bytes).unwrap();
        let (key, bound) = (u128::from(dtype.order_key(&bytes)), bound.parse().unwrap());
        [dtype.first_key_from(bound), dtype.first_key_after(bound)].map(|first| key >= first)
    };
    let (below, equal, above) = ([false, false], [true, false], [true, true]);
    for (dtype, value, bound, expected) in [
        (
            Dtype::Int64,
            "9007199254740993",
            "9007199254740992.0",
            above,
        ),
        (Dtype::Int64, "-3", "-2.5", below),
        (Dtype::Int64, "-2", "-2.5", above),
        (Dtype::Int64, "-9223372036854775808", "-inf", above),
        (Dtype::Int64, "9223372036854775807", "1e300", below),
        (Dtype::Int8, "5", "5.0", equal),
        (
            Dtype::Uint64,
            "18446744073709551615",
            "18446744073709551615",
            equal,
        ),
        (Dtype::Uint64, "0", "-1", above),
        (
            Dtype::Float64,
            "9007199254740992",
            "9007199254740993",
            below,
        ),
        (
            Dtype::Float64,
            "9007199254740996",
            "9007199254740995",
            above,
        ),
        (Dtype::Float64, "-0.0", "0", equal),
        (Dtype::Float64, "inf", "inf", equal),
        (Dtype::Float32, "0.1", "0.1", above),
    ] {
        assert_eq!(passes(dtype, value, bound), expected, "{value} {bound}");
    }
}

#[test]
fn order_keys_sort_as_values() {
    for dtype in [Dtype::Int8, Dtype::Int64, Dtype::Float16, Dtype::Float64] {
        let key = |number: Number| {
            let mut bytes = Vec::new();
            dtype.append(number, &mut bytes).unwrap();
            dtype.order_key(&bytes)
        };
        let mut keys = vec![key(dtype.lowest())];
        keys.extend([-100.0, -1.0, 0.0, 1.0, 127.0].map(Number::Float).map(key));
        assert!(keys.is_sorted_by(|low, high| low < high), "{dtype}");
        assert_eq!(key(Number::Float(-0.0)), key(Number::Float(0.0)));
    }
}
