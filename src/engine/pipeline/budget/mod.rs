//! Shares out calls, memory and permits to sample among clients.
//!
//! Only a request that holds no memory waits for some, so no two wait for each other. One that has
//! begun takes more only if it is free. The queue is served in rounds of one request for each
//! client, apart from requests whose own client is at its share.
//!
//! A large ticket takes memory before its request can queue. So an eighth is set aside as a
//! **lobby** for tickets. Nobody waits for that, and so a ticket that lies there is in nobody's way.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytesize::ByteSize;
use hopfeed_store::locked;
use tokio::sync::oneshot;

use super::Settings;
use crate::metrics::{Metrics, Unavailable};

#[derive(Debug, thiserror::Error)]
pub enum BudgetError {
    #[error(transparent)]
    Unavailable(#[from] Unavailable),

    #[error(
        "this request needs {} or more, and a client's share of the server's memory is {}; lower \
         the batch size or the fan-out, ask for less in one call, or raise the server's --memory \
         or --client-share",
        ByteSize(*bytes), ByteSize(*share)
    )]
    TooLarge { bytes: u64, share: u64 },

    #[error(
        "an answer for this request needs {} or more, and a shard has {} for its answers; lower \
         the batch size or the fan-out, or raise the shards' --memory",
        ByteSize(*bytes), ByteSize(*share)
    )]
    TooLargeToAnswer { bytes: u64, share: u64 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Usage {
    calls: u64,
    bytes: u64,
    lobby_bytes: u64,
}

#[derive(Debug)]
pub struct Budget {
    limit: Usage,
    share: Usage,
    queue_timeout: Duration,
    is_for_peers: bool,
    metrics: Arc<Metrics>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    total: Usage,
    /// Only those that hold something.
    clients: HashMap<Arc<str>, Usage>,
    /// One sampling a worker: more would only take memory, and delay the chunks of older batches.
    free_permits: usize,
    /// By ascending round.
    queue: VecDeque<QueuedCall>,
    /// The latest round of which a request has started.
    round: u64,
}

#[derive(Debug)]
struct QueuedCall {
    client: Arc<str>,
    bytes: u64,
    round: u64,
    grant: oneshot::Sender<(Reservation, Permit)>,
}

/// Memory, which is given back on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<Budget>,
    client: Arc<str>,
    calls: u64,
    /// These change only under the budget's lock.
    bytes: AtomicU64,
    lobby_bytes: AtomicU64,
}

/// One call. Its own reservation is for its message.
#[derive(Clone, Debug)]
pub struct Account(Arc<Reservation>);

#[derive(Debug)]
pub struct Permit(Arc<Budget>);

/// The part of a shard's memory in which it answers its peers.
fn peer_bytes(settings: &Settings) -> u64 {
    settings.memory_bytes / 4 * u64::from(settings.has_peers())
}

impl State {
    fn with_permits(free_permits: usize) -> Mutex<Self> {
        Mutex::new(Self {
            free_permits,
            ..Self::default()
        })
    }

    /// Behind its client's other requests, and ahead of the later ones of other clients.
    fn enqueue(&mut self, mut waiter: QueuedCall) {
        let own = self.queue.iter().rfind(|of| of.client == waiter.client);
        waiter.round = 1 + own.map_or(0, |of| of.round).max(self.round);
        let place = self.queue.partition_point(|of| of.round <= waiter.round);
        self.queue.insert(place, waiter);
    }

    fn of(&self, client: &str) -> Usage {
        self.clients.get(client).copied().unwrap_or_default()
    }

    fn change(&mut self, client: &Arc<str>, change: impl Fn(&mut Usage)) {
        change(&mut self.total);
        let own = self.clients.entry(client.clone()).or_default();
        change(own);
        if *own == Usage::default() {
            self.clients.remove(client);
        }
    }
}

impl Budget {
    /// For clients.
    pub fn new(settings: &Settings, metrics: Arc<Metrics>) -> Arc<Self> {
        metrics.memory_limit.set(settings.memory_bytes as i64);
        let (bytes, threads) = (
            settings.memory_bytes - peer_bytes(settings),
            settings.threads.get(),
        );
        let mut budget = Self::of(
            (settings.max_calls, bytes),
            settings.client_share,
            settings,
            metrics,
        );
        // While one batch of a shard waits for its peers, another can use the core.
        budget.state = State::with_permits(threads << u8::from(settings.has_peers()));
        Arc::new(budget)
    }

    /// For a shard's peers. Their own budgets bound their calls.
    pub fn for_peers(settings: &Settings, metrics: Arc<Metrics>) -> Arc<Self> {
        let mut budget = Self::of(
            (u32::MAX.into(), peer_bytes(settings)),
            1.0,
            settings,
            metrics,
        );
        budget.is_for_peers = true;
        Arc::new(budget)
    }

    fn of(
        (calls, memory): (u64, u64),
        share: f64,
        settings: &Settings,
        metrics: Arc<Metrics>,
    ) -> Self {
        let share_of = |limit: u64| (limit as f64 * share).ceil() as u64;
        let (bytes, lobby_bytes) = (memory - memory / 8, memory / 8);
        Self {
            limit: Usage {
                calls,
                bytes,
                lobby_bytes,
            },
            share: Usage {
                calls: share_of(calls),
                bytes: share_of(bytes).min(bytes),
                lobby_bytes: share_of(lobby_bytes),
            },
            queue_timeout: settings.queue_timeout,
            is_for_peers: false,
            metrics,
            state: State::with_permits(settings.threads.get()),
        }
    }

    pub fn share_bytes(&self) -> u64 {
        self.share.bytes
    }

    /// Admits a call, or refuses it at once.
    pub fn open(self: &Arc<Self>, client: &str) -> Result<Account, Unavailable> {
        let client: Arc<str> = client.into();
        self.update(|state| {
            if state.total.calls >= self.limit.calls {
                return Err(self.overloaded("the server is at its --max-calls"));
            }
            if state.of(&client).calls >= self.share.calls {
                return Err(self.overloaded("this client is at its share of --max-calls"));
            }
            state.change(&client, |usage| usage.calls += 1);
            Ok(())
        })?;
        Ok(Account(Arc::new(self.reserve(client, 1, 0))))
    }

    fn overloaded(&self, cause: &'static str) -> Unavailable {
        self.metrics.counted(Unavailable::Overloaded(cause))
    }

    /// For what has been added to the state already.
    fn reserve(self: &Arc<Self>, client: Arc<str>, calls: u64, bytes: u64) -> Reservation {
        Reservation {
            budget: self.clone(),
            client,
            calls,
            bytes: bytes.into(),
            lobby_bytes: 0.into(),
        }
    }

    fn fits_share(&self, state: &State, client: &str, bytes: u64) -> bool {
        bytes <= self.share.bytes - state.of(client).bytes
    }

    fn fits(&self, state: &State, client: &str, bytes: u64) -> bool {
        self.fits_share(state, client, bytes) && bytes <= self.limit.bytes - state.total.bytes
    }

    fn could_fit(&self, bytes: u64) -> Result<(), BudgetError> {
        match self.share.bytes {
            share if bytes <= share => Ok(()),
            share if self.is_for_peers => Err(BudgetError::TooLargeToAnswer { bytes, share }),
            share => Err(BudgetError::TooLarge { bytes, share }),
        }
    }

    /// Changes the state, and starts the requests for which there is room now.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = locked(&self.state);
        let result = change(&mut state);
        state.queue.retain(|waiter| !waiter.grant.is_closed());
        let (mut started, mut place, mut is_memory_spoken_for) = (Vec::new(), 0, false);
        while state.free_permits > 0
            && let Some(QueuedCall { client, bytes, .. }) = state.queue.get(place)
        {
            if *bytes == 0 || !is_memory_spoken_for && self.fits(&state, client, *bytes) {
                let waiter = state.queue.remove(place).expect("just seen");
                state.change(&waiter.client, |usage| usage.bytes += waiter.bytes);
                state.free_permits -= 1;
                state.round = state.round.max(waiter.round);
                started.push(waiter);
            } else {
                is_memory_spoken_for |= self.fits_share(&state, client, *bytes);
                place += 1;
            }
        }
        let used = (state.total.bytes + state.total.lobby_bytes) as i64;
        if self.is_for_peers {
            self.metrics.peer_memory.set(used);
        } else {
            self.metrics.calls_in_flight.set(state.total.calls as i64);
            self.metrics.memory_used.set(used);
            self.metrics.queue_length.set(state.queue.len() as i64);
        }
        // A grant that nobody takes is dropped, which locks.
        drop(state);
        for waiter in started {
            let reservation = self.reserve(waiter.client, 0, waiter.bytes);
            let _ = waiter.grant.send((reservation, Permit(self.clone())));
        }
        result
    }
}

impl Account {
    /// A message up to this size reserves no memory. `--max-calls` bounds these.
    pub const FREE_BYTES: u64 = 64 << 10;

    pub fn client(&self) -> &str {
        &self.0.client
    }

    /// Takes memory for the call's own messages, up to `bytes` in all, if it is free. They go to
    /// the lobby if there is room.
    pub fn hold(&self, bytes: u64) -> Result<(), BudgetError> {
        if bytes <= self.held() || self.0.bytes.load(Relaxed) == 0 && self.0.resize_in_lobby(bytes)
        {
            return Ok(());
        }
        self.0.budget.could_fit(bytes)?;
        self.0.grow_or_refuse(bytes)?;
        self.0.resize_in_lobby(0);
        Ok(())
    }

    /// Takes memory for a reply that is made whole, before it is made.
    pub fn hold_reply(&self, bytes: u64) -> Result<(), BudgetError> {
        match bytes > Self::FREE_BYTES {
            true => self.hold(self.held().saturating_add(bytes)),
            false => Ok(()),
        }
    }

    pub fn held(&self) -> u64 {
        self.0.bytes.load(Relaxed) + self.0.lobby_bytes.load(Relaxed)
    }

    pub fn release(&self) {
        self.0.resize_in_lobby(0);
        self.0.shrink(0);
    }

    /// Waits for a permit and `bytes`. A call that holds memory waits only for the permit.
    pub async fn admit(
        &self,
        bytes: u64,
        goes_first: bool,
    ) -> Result<(Reservation, Permit), BudgetError> {
        let Reservation { budget, client, .. } = &*self.0;
        let held = self.0.bytes.load(Relaxed);
        budget.could_fit(bytes.saturating_add(held))?;
        let awaited = if held > 0 { 0 } else { bytes };
        let (grant, granted) = oneshot::channel();
        let mut place = Place { budget, granted };
        let waiter = QueuedCall {
            client: client.clone(),
            bytes: awaited,
            round: 0,
            grant,
        };
        budget.update(|state| match goes_first {
            true => state.queue.push_front(waiter),
            false => state.enqueue(waiter),
        });
        loop {
            if let Ok(granted) =
                tokio::time::timeout(budget.queue_timeout, &mut place.granted).await
            {
                let (reservation, permit) =
                    granted.expect("only a waiter that has left is dropped");
                reservation.grow_or_refuse(bytes)?;
                return Ok((reservation, permit));
            }
            if !budget.update(|state| budget.fits(state, client, awaited)) {
                return Err(budget.overloaded(NO_MEMORY).into());
            }
        }
    }

    /// Takes `bytes` without a permit, if they are free.
    pub fn admit_at_once(&self, bytes: u64) -> Option<Reservation> {
        let Reservation { budget, client, .. } = &*self.0;
        Some(budget.reserve(client.clone(), 0, 0)).filter(|reservation| reservation.grow(bytes))
    }

    /// What to ask [`Account::admit`] for after `bytes` were not free, since a later step may need
    /// more.
    pub fn with_spare(&self, bytes: u64) -> u64 {
        let most = self.0.budget.share.bytes - self.0.bytes.load(Relaxed);
        bytes.saturating_add(bytes / 2).min(most).max(bytes)
    }
}

const NO_MEMORY: &str = "other requests hold the server's --memory, or this client's share of it";

/// In the queue. Leaving it may let those behind start.
struct Place<'a> {
    budget: &'a Arc<Budget>,
    granted: oneshot::Receiver<(Reservation, Permit)>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.granted.close();
        self.budget.update(|_| ());
    }
}

impl Reservation {
    /// Whether it holds at least `bytes` now. It never waits.
    pub fn grow(&self, bytes: u64) -> bool {
        bytes <= self.bytes.load(Relaxed)
            || self.budget.update(|state| {
                let more = bytes.saturating_sub(self.bytes.load(Relaxed));
                let fits = self.budget.fits(state, &self.client, more);
                if fits {
                    state.change(&self.client, |usage| usage.bytes += more);
                    self.bytes.fetch_add(more, Relaxed);
                }
                fits
            })
    }

    fn resize_in_lobby(&self, bytes: u64) -> bool {
        let Budget { limit, share, .. } = &*self.budget;
        self.budget.update(|state| {
            let held = self.lobby_bytes.load(Relaxed);
            let resized = |usage: Usage| usage.lobby_bytes - held + bytes;
            let fits = resized(state.total) <= limit.lobby_bytes
                && resized(state.of(&self.client)) <= share.lobby_bytes;
            if fits {
                state.change(&self.client, |usage| usage.lobby_bytes = resized(*usage));
                self.lobby_bytes.store(bytes, Relaxed);
            }
            fits
        })
    }

    fn grow_or_refuse(&self, bytes: u64) -> Result<(), BudgetError> {
        match self.grow(bytes) {
            true => Ok(()),
            false => Err(self.budget.overloaded(NO_MEMORY).into()),
        }
    }

    pub fn shrink(&self, bytes: u64) {
        self.budget.update(|state| {
            let freed = self.bytes.fetch_min(bytes, Relaxed).saturating_sub(bytes);
            state.change(&self.client, |usage| usage.bytes -= freed);
        });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.update(|state| {
            state.change(&self.client, |usage| {
                usage.calls -= self.calls;
                usage.bytes -= self.bytes.load(Relaxed);
                usage.lobby_bytes -= self.lobby_bytes.load(Relaxed);
            })
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.update(|state| state.free_permits += 1);
    }
}
