//! Helpers for scanning a state's keys a bounded number at a time.

use crate::state::Blob;

/// The most keys in one scan.
pub const SCAN_KEYS: usize = 256;

/// The lowest key above `key`.
pub fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// The lowest key above all that start with `prefix`, whose first byte is below 255.
pub fn beyond(prefix: &[u8]) -> Vec<u8> {
    let last = prefix.iter().rposition(|byte| *byte < u8::MAX).unwrap_or(0);
    [&prefix[..last], &[prefix[last] + 1]].concat()
}

/// The key at which to resume a scan that asked for `limit` keys and got `found`. None if the scan has reached its end.
pub fn rest_from(found: &[Blob], limit: usize) -> Option<Vec<u8>> {
    found.last().filter(|_| found.len() == limit).map(|last| after(last))
}
