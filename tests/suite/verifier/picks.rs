//! The draws at one target, as `docs/draws.md` has them. A weight of 0 marks an ineligible edge.

use std::collections::{BTreeMap, HashSet};

use hopfeed_store::{Key, Permutation};

#[derive(Clone, Copy)]
pub struct Wanted {
    pub fanout: i64,
    pub replace: bool,
}

impl Wanted {
    fn takes_all(self, degree: usize) -> bool {
        self.fanout == -1 || degree == 0 || (!self.replace && self.fanout as usize >= degree)
    }
}

fn unit(bits: u64) -> f64 {
    (bits >> 11) as f64 / 2f64.powi(53)
}

fn eligible(weights: &[f64]) -> Vec<usize> {
    (0..weights.len()).filter(|&at| weights[at] > 0.0).collect()
}

pub fn uniform(key: Key, degree: usize, wanted: Wanted) -> Vec<usize> {
    if wanted.takes_all(degree) {
        return (0..degree).collect();
    }
    let (count, degree) = (wanted.fanout as u64, degree as u64);
    if wanted.replace {
        return ((0..count).map(|draw| key.with(draw).below(degree) as usize)).collect();
    }
    let mut chosen = Vec::new();
    for draw in 0..count {
        let ceiling = degree - count + draw;
        let rank = key.with(draw).below(ceiling + 1);
        chosen.push(match count {
            65.. => Permutation::new(key, degree).at(draw),
            _ if chosen.contains(&(rank as usize)) => ceiling,
            _ => rank,
        } as usize);
    }
    let distinct: HashSet<_> = chosen.iter().collect();
    assert_eq!(distinct.len() as u64, count);
    chosen
}

fn by_halves(key: Key, candidates: &[usize], weights: &[f64], wanted: Wanted) -> Vec<usize> {
    fn sum(leaves: &[f64]) -> f64 {
        match leaves.split_at(leaves.len() / 2) {
            ([], [only]) => *only,
            (left, right) => sum(left) + sum(right),
        }
    }
    if wanted.takes_all(candidates.len()) {
        return candidates.to_vec();
    }
    let mut leaves: Vec<f64> = candidates.iter().map(|&rank| weights[rank]).collect();
    leaves.resize(leaves.len().next_power_of_two(), 0.0);
    let draw = |draw: u64| {
        let mut point = unit(key.with(draw).bits()) * sum(&leaves);
        let (mut start, mut width) = (0, leaves.len());
        while width > 1 {
            width /= 2;
            let [left, right] = [start, start + width].map(|at| sum(&leaves[at..at + width]));
            if point >= left && right > 0.0 {
                (point, start) = (point - left, start + width);
            }
        }
        if !wanted.replace {
            leaves[start] = 0.0;
        }
        candidates[start]
    };
    (0..wanted.fanout as u64).map(draw).collect()
}

pub fn by_rejection(key: Key, weights: &[f64], ceiling: f64, wanted: Wanted) -> Vec<usize> {
    if wanted.takes_all(weights.len()) {
        return eligible(weights);
    }
    let (degree, mut chosen) = (weights.len() as u64, Vec::new());
    for attempt in 0..degree {
        if chosen.len() == wanted.fanout as usize {
            return chosen;
        }
        let product = u128::from(key.with(attempt).bits()) * u128::from(degree);
        let (rank, share) = ((product >> 64) as usize, unit(product as u64));
        if share * ceiling < weights[rank] && (wanted.replace || !chosen.contains(&rank)) {
            chosen.push(rank);
        }
    }
    let mut free = eligible(weights);
    free.retain(|rank| wanted.replace || !chosen.contains(rank));
    let rest = Wanted {
        fanout: wanted.fanout - chosen.len() as i64,
        ..wanted
    };
    chosen.extend(by_halves(key.with(degree), &free, weights, rest));
    chosen
}

pub fn latest(key: Key, weights: &[f64], times: &[f64], rule: (bool, Wanted)) -> Vec<usize> {
    let (is_weighted, wanted) = rule;
    let mut ranks = eligible(weights);
    ranks.sort_by(|&left, &right| times[left].total_cmp(&times[right]));
    let latest = &ranks[ranks.len().saturating_sub(wanted.fanout as usize)..];
    if is_weighted {
        return by_halves(key, latest, weights, wanted);
    }
    let places = uniform(key, latest.len(), wanted);
    places.into_iter().map(|place| latest[place]).collect()
}

/// The ranks with their weights in the estimate.
pub fn labor(key: Key, sources: &[u32], weights: &[f64], wanted: Wanted) -> Vec<(usize, f32)> {
    let ranks = eligible(weights);
    if wanted.takes_all(weights.len()) {
        return ranks.into_iter().map(|rank| (rank, 1.0)).collect();
    }
    let mut bundles = BTreeMap::<u64, Vec<usize>>::new();
    for &rank in &ranks {
        bundles
            .entry(key.with(sources[rank].into()).bits())
            .or_default()
            .push(rank);
    }
    let fanout = wanted.fanout as usize;
    let (picks, mut chosen) = (fanout.min(ranks.len()), Vec::new());
    for (&hash, bundle) in &bundles {
        let taken = bundle.len().min(picks - chosen.len());
        if taken == 0 {
            break;
        }
        // The places among the other bundles before which there is still room.
        let others = bundles
            .iter()
            .filter(|other| *other.0 != hash)
            .map(|other| other.1.len());
        let filled = others.scan(0, |edges, own| {
            Some(*edges + own).inspect(|&sum| *edges = sum)
        });
        let gaps = 1 + filled.take_while(|&edges| edges < fanout).count();
        let weight =
            (picks * bundle.len() * bundles.len()) as f64 / (taken * gaps * ranks.len()) as f64;
        let first =
            key.with(hash).below(bundle.len() as u64) as usize * usize::from(taken < bundle.len());
        chosen.extend((first..first + taken).map(|at| (bundle[at % bundle.len()], weight as f32)));
    }
    chosen
}

pub fn by_priority(
    key: Key,
    sources: &[u32],
    weights: &[f64],
    wanted: Wanted,
) -> Vec<(usize, f32)> {
    let mut copies = BTreeMap::<u32, u64>::new();
    let priorities: Vec<f64> = (sources.iter().zip(weights))
        .map(|(&source, weight)| {
            let copy = copies.entry(source).or_default();
            *copy += 1;
            (unit(key.with((*copy - 1) << 32 | u64::from(source)).bits()) + 2f64.powi(-53)) / weight
        })
        .collect();
    let mut ranks = eligible(weights);
    let total: f64 = ranks.iter().map(|&rank| weights[rank]).sum();
    ranks.sort_by(|&left, &right| priorities[left].total_cmp(&priorities[right]));
    let least = (ranks.get(wanted.fanout as usize)).map_or(0.0, |&next| 1.0 / priorities[next]);
    ranks.truncate(wanted.fanout as usize);
    ranks.sort_unstable();
    let estimate = |rank: usize| (weights[rank].max(least) / total * ranks.len() as f64) as f32;
    ranks.iter().map(|&rank| (rank, estimate(rank))).collect()
}
