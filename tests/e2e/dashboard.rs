//! The dashboard, in Chromium. The tests are in `tests/dashboard`.

use crate::harness::{Host, shared};
use crate::sdk::pytest_in;

#[test]
fn pages() {
    pytest_in(&Host::storage(""), "dashboard", "pages");
}

#[test]
fn guests() {
    pytest_in(&shared(), "dashboard", "guests");
}
