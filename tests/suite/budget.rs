//! The queue for memory and workers, polled one step at a time.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hopfeed_engine::pipeline::{Account, BudgetError, Pipeline, Reservation, Settings};

fn budget(queue_timeout: Duration) -> Arc<Pipeline> {
    let settings = Settings {
        threads: 8.try_into().unwrap(),
        // 100 beside the lobby.
        memory_bytes: 114,
        max_calls: 6,
        queue_timeout,
        ..Settings::default()
    };
    Pipeline::new(settings).unwrap()
}

fn waits(admission: impl Future) -> bool {
    admission.now_or_never().is_none()
}

fn at_once(account: &Account, bytes: u64) -> Result<Reservation, BudgetError> {
    let admitted = account.admit(bytes, false).now_or_never();
    Ok(admitted.expect("it does not wait")?.0)
}

#[tokio::test]
async fn the_queue_is_in_order_but_passes_a_client_at_its_share() {
    let budget = budget(Duration::from_secs(3600));
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|client| budget.open(client).unwrap());
    let held_by_a = at_once(&a, 50).unwrap();
    let mut more_for_a = Box::pin(a.admit(10, false));
    assert!(waits(&mut more_for_a));
    let held_by_b = at_once(&b, 30).unwrap();

    let (mut large, mut small) = (Box::pin(c.admit(40, false)), Box::pin(d.admit(5, false)));
    assert!(waits(&mut large) && waits(&mut small));
    assert!(held_by_b.grow(35) && !held_by_b.grow(51) && !held_by_a.grow(51));
    drop(large);
    assert!(!waits(&mut small) && waits(&mut more_for_a));
    held_by_a.shrink(40);
    assert!(!waits(&mut more_for_a));

    drop((small, more_for_a, held_by_a, held_by_b));
    drop((a, b, c, d));
    // Every call, byte and worker is free again.
    let all = ["a", "b", "c", "d", "e", "f"].map(|client| budget.open(client).unwrap());
    let bytes = [50, 50, 0, 0, 0, 0, 0, 0]
        .into_iter()
        .zip(all.iter().cycle());
    let admitted = bytes.map(|(bytes, account)| account.admit(bytes, false).now_or_never());
    let admitted = Vec::from_iter(admitted);
    assert!(admitted.iter().all(|of| matches!(of, Some(Ok(_)))));
    assert!(waits(all[5].admit(0, false)));
}

#[tokio::test]
async fn a_call_whose_ticket_is_in_the_lobby_waits_its_turn() {
    let budget = budget(Duration::from_secs(3600));
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|client| budget.open(client).unwrap());
    let held = [&a, &b].map(|account| at_once(account, 50).unwrap());
    assert!(c.hold(8).is_err());
    assert!(c.hold(7).is_ok() && d.hold(7).is_ok());
    assert!(a.hold(1).is_err());
    let mut admission = Box::pin(c.admit(50, false));
    assert!(waits(&mut admission));
    drop(held);
    assert!(!waits(&mut admission));
    c.release();
    drop(d);
    assert_eq!(budget.metrics.memory_used.get(), 0);
}

#[tokio::test]
async fn a_call_that_holds_memory_never_waits_for_more() {
    let budget = budget(Duration::from_millis(1));
    let [a, b, c] = ["a", "b", "c"].map(|client| budget.open(client).unwrap());
    let _held = [&a, &b].map(|account| at_once(account, 45).unwrap());
    let waited = c.admit(20, false).await;
    assert!(matches!(waited, Err(BudgetError::Unavailable(_))));
    c.hold(8).unwrap();
    assert!(matches!(at_once(&c, 20), Err(BudgetError::Unavailable(_))));
    assert!(matches!(at_once(&c, 46), Err(BudgetError::TooLarge { .. })));
    assert!(at_once(&c, 2).is_ok());
}

#[tokio::test]
async fn clients_take_turns_however_many_requests_each_has_queued() {
    let budget = budget(Duration::from_secs(3600));
    let [many, one] = ["many", "one"].map(|client| budget.open(client).unwrap());
    let mut permits = Vec::new();
    for _ in 0..8 {
        permits.push(many.admit(0, false).await.unwrap());
    }
    let mut queued = [&many, &many, &many, &one].map(|of| Box::pin(of.admit(0, false)));
    assert!(queued.iter_mut().all(waits));
    permits.truncate(6);
    let started = queued.each_mut().map(FutureExt::now_or_never);
    assert_eq!(started.map(|of| of.is_some()), [true, false, false, true]);
}
