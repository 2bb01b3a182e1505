//! Faults that can be injected into a registration request.

use parking_lot::Mutex;

use super::store::{RegistrationResult, User};
use crate::http::{Request, Response};

/// A registration request that has been received and is not yet stored.
pub struct Call<'a> {
    /// The 1-based sequence number of the request.
    pub number: usize,
    pub users: &'a [User],
    pub request: &'a Request<'a>,
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// Sends this response without storing any user.
    Before(Response),
    /// Stores every user, then sends this response.
    After(Response),
    /// Stores the first half of the users, rounded up, then sends this response.
    Midway(Response),
    /// Stores every user, and shuffles the results with this seed.
    Shuffle(u64),
    /// Stores every user, and omits the first result.
    OmitFirstResult,
}

impl Fault {
    pub(super) fn count_stored_users(&self, user_count: usize) -> usize {
        match self {
            Self::Before(_) => 0,
            Self::Midway(_) => user_count.div_ceil(2),
            Self::After(_) | Self::Shuffle(_) | Self::OmitFirstResult => user_count,
        }
    }

    /// Modifies `results` in place, or returns the response that replaces them.
    pub(super) fn apply(self, results: &mut Vec<RegistrationResult>) -> Option<Response> {
        match self {
            Self::Before(response) | Self::After(response) | Self::Midway(response) => return Some(response),
            Self::Shuffle(seed) => fastrand::Rng::with_seed(seed).shuffle(results),
            Self::OmitFirstResult => drop(results.remove(0)),
        }
        None
    }
}

/// Returns a fault injector that applies a random fault to each request with the given `probability`.
///
/// Use it with `Single` or a format whose results identify their user. It may store a user and then return 429, so the
/// job needs `outcome = "{{ 'doubt' if status == 429 }}"`.
pub fn create_random_faults(seed: u64, probability: f64) -> impl Fn(&Call) -> Option<Fault> + Send + Sync {
    let random = Mutex::new(fastrand::Rng::with_seed(seed));
    move |_| {
        let mut random = random.lock();
        let responses =
            [Response::Drop, Response::Stall, Response::status(429), Response::status(500), Response::status(502)];
        let response = random.choice(responses)?;
        let fault = match random.u8(..10) {
            0..3 => Fault::Before(response),
            3..6 => Fault::After(response),
            6..8 => Fault::Midway(response),
            8 => Fault::Shuffle(random.u64(..)),
            _ => Fault::OmitFirstResult,
        };
        (random.f64() < probability).then_some(fault)
    }
}
