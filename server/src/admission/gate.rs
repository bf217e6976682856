//! How many connections are let in: in all, per address, and before they have shown a token.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use parking_lot::{Mutex, MutexGuard};

/// Connections that have yet to show a token.
const STRANGERS: Limit = Limit { each: 256, all: 1024 };
/// With this many strangers, a new one must first prove its address, so that forged ones hold no place.
const STRANGERS_ON_TRUST: usize = 64;

#[derive(Clone, Copy)]
pub struct Limit {
    pub each: usize,
    pub all: usize,
}

pub struct Gate {
    connections: Arc<Count>,
    strangers: Arc<Count>,
}

struct Count {
    limit: Limit,
    /// The number of open connections, in all and per address.
    open: Mutex<(usize, HashMap<IpAddr, usize>)>,
}

/// Given back when it is dropped.
pub struct Slot(Arc<Count>, IpAddr);

impl Gate {
    pub fn new(connections: Limit) -> Self {
        let count = |limit| Arc::new(Count { limit, open: Mutex::default() });
        Self { connections: count(connections), strangers: count(STRANGERS) }
    }

    pub fn wants_proof_of_address(&self) -> bool {
        self.strangers.open().0 >= STRANGERS_ON_TRUST
    }

    pub fn admit_stranger(&self, from: IpAddr) -> Option<Slot> {
        self.strangers.take(from)
    }

    pub fn clients(&self) -> usize {
        self.connections.open().0
    }

    /// The other nodes of a cluster need no place.
    pub fn admit_client(&self, from: IpAddr) -> Option<Slot> {
        self.connections.take(from)
    }
}

impl Count {
    fn take(self: &Arc<Self>, from: IpAddr) -> Option<Slot> {
        let (all, each) = &mut *self.open();
        if *all >= self.limit.all || each.get(&from).is_some_and(|&count| count >= self.limit.each) {
            return None;
        }
        *all += 1;
        *each.entry(from).or_default() += 1;
        Some(Slot(self.clone(), from))
    }

    fn open(&self) -> MutexGuard<'_, (usize, HashMap<IpAddr, usize>)> {
        self.open.lock()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let (all, each) = &mut *self.0.open();
        *all -= 1;
        if let Some(count @ 2..) = each.remove(&self.1) {
            each.insert(self.1, count - 1);
        }
    }
}

#[test]
fn strangers_have_few_places_each_and_in_all() {
    let gate = Gate::new(Limit { each: 300, all: 2000 });
    let fill =
        |host: u8| Vec::from_iter(std::iter::from_fn(|| gate.admit_stranger([127, 0, 0, host].into())));
    assert!(!gate.wants_proof_of_address());
    let mut passes = [1, 2, 3, 4, 5].map(fill);
    assert_eq!(
        (passes.each_ref().map(Vec::len), gate.wants_proof_of_address()),
        ([256, 256, 256, 256, 0], true)
    );

    passes[0].truncate(200);
    assert_eq!(fill(5).len(), 56);
    drop(passes);
    assert!(gate.strangers.open().1.is_empty() && gate.strangers.open().0 == 0);
}
