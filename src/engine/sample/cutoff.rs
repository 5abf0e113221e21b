//! Chooses the nodes of the highest hazards whose rows fit a budget.
//!
//! A cached byte saves as much as its row is likely, whatever the row's width. Hazards are ranked
//! by their upper 16 bits, their **grade**, which tells them apart to under 1% and needs no sort.

use serde::{Deserialize, Serialize};

/// No positive float has a grade this high.
const GRADES: u16 = 1 << 15;

fn grade(hazard: f32) -> u16 {
    (hazard.to_bits() >> 16) as u16
}

/// Grades, each with a count of one type's nodes. Those of several shards can be appended.
pub type Tally = Vec<(u16, u32)>;

/// Leaves out the nodes that have no chance.
pub fn tally(hazards: impl Iterator<Item = f32>) -> Tally {
    let mut counts = vec![0; GRADES.into()];
    for hazard in hazards.filter(|&hazard| hazard > 0.0) {
        counts[usize::from(grade(hazard))] += 1;
    }
    ((0..).zip(counts).filter(|&(_, count)| count > 0)).collect()
}

/// Takes one type's nodes that are above a grade, and the first of those at it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cutoff {
    lowest: u16,
    ties_left: u64,
}

impl Cutoff {
    /// For each type, with the count of nodes that it takes.
    pub fn of_types(tallies: &[Tally], row_bytes: &[u64], budget: u64) -> Vec<(Self, u64)> {
        let mut bytes_by_grade = vec![0u64; GRADES.into()];
        for (tally, &bytes) in tallies.iter().zip(row_bytes) {
            for &(grade, count) in tally {
                let sum = &mut bytes_by_grade[usize::from(grade)];
                *sum = sum.saturating_add(bytes.saturating_mul(count.into()));
            }
        }
        let (mut lowest, mut left) = (GRADES - 1, budget);
        while lowest > 0 && bytes_by_grade[usize::from(lowest)] <= left {
            left -= bytes_by_grade[usize::from(lowest)];
            lowest -= 1;
        }
        let of_type = |(tally, &bytes): (&Tally, &u64)| {
            let lowest = if bytes > 0 { lowest } else { GRADES };
            let count_from = |least: u16| -> u64 {
                let counts = tally.iter().filter(|(grade, _)| *grade >= least);
                counts.map(|&(_, count)| u64::from(count)).sum()
            };
            let above = count_from(lowest + 1);
            let ties_left = (count_from(lowest) - above).min(left / bytes.max(1));
            left -= ties_left * bytes;
            (Self { lowest, ties_left }, above + ties_left)
        };
        tallies.iter().zip(row_bytes).map(of_type).collect()
    }

    /// The nodes have to be offered in ascending order.
    pub fn takes(&mut self, hazard: f32) -> bool {
        let is_tie = hazard > 0.0 && grade(hazard) == self.lowest && self.ties_left > 0;
        self.ties_left -= u64::from(is_tie);
        is_tie || (hazard > 0.0 && grade(hazard) > self.lowest)
    }
}

/// For each type, ascending. A type whose rows cost nothing has none.
pub fn likeliest(hazards: &[Vec<f32>], row_bytes: &[u64], budget: u64) -> Vec<Vec<u32>> {
    let tallies = Vec::from_iter(hazards.iter().map(|all| tally(all.iter().copied())));
    let of_type = |(all, (mut cutoff, _)): (&Vec<f32>, (Cutoff, u64))| {
        let taken = (0..).zip(all).filter(|(_, hazard)| cutoff.takes(**hazard));
        taken.map(|(node, _)| node).collect()
    };
    let cutoffs = Cutoff::of_types(&tallies, row_bytes, budget);
    hazards.iter().zip(cutoffs).map(of_type).collect()
}
