//! The digest that stands for a secret or a long value in the ledger, in lock names and on the queue.

use sha1::{Digest, Sha1};

pub fn compute_digest(text: impl AsRef<[u8]>) -> String {
    hex::encode(Sha1::digest(text))
}
