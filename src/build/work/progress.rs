//! Shows how far a stage is: a bar on a terminal, and lines of log elsewhere.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressState, ProgressStyle};

const LOG_EVERY: Duration = Duration::from_secs(30);

/// The size of one of `count` tasks that share `total`, where the true sizes are unknown.
pub fn even_share(total: u64, count: usize, index: usize) -> u64 {
    total / count as u64 + u64::from((index as u64) < total % count as u64)
}

pub struct Progress {
    title: &'static str,
    unit: &'static str,
    bar: ProgressBar,
    logged: Mutex<Instant>,
}

impl Progress {
    pub fn start(title: &'static str, unit: &'static str, total: u64) -> Self {
        let template = "{prefix:<24} {wide_bar} {percent:>3}% {rate:>24} {eta:>4}";
        let rate = move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            let _ = write!(out, "{} {unit}/s", HumanCount(state.per_sec() as u64));
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self {
            title,
            unit,
            bar: (ProgressBar::new(total).with_style(style.with_key("rate", rate)))
                .with_prefix(title),
            logged: Mutex::new(Instant::now()),
        }
    }

    pub fn advance(&self, amount: u64) {
        self.bar.inc(amount);
        if self.bar.is_hidden()
            && let Ok(mut logged) = self.logged.try_lock()
            && logged.elapsed() > LOG_EVERY
        {
            *logged = Instant::now();
            let percent = 100 * self.bar.position() / self.bar.length().unwrap_or(0).max(1);
            let left = HumanDuration(self.bar.eta());
            tracing::info!("{}: {percent}%, about {left} left", self.title);
        }
    }

    pub fn finish(self) {
        let (done, seconds) = (self.bar.position(), self.bar.elapsed().as_secs_f64());
        self.bar.finish_and_clear();
        tracing::info!(
            "{}: {} {} in {seconds:.1} s, {} a second",
            self.title,
            HumanCount(done),
            self.unit,
            HumanCount((done as f64 / seconds) as u64)
        );
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
