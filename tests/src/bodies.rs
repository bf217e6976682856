//! Bodies to send.

/// They do not compress, so they take as much room as their size says.
pub fn random_bodies(count: usize, size: usize) -> Vec<Vec<u8>> {
    let body = |_| {
        let mut body = vec![0; size];
        rand::fill(&mut body[..]);
        body
    };
    (0..count).map(body).collect()
}
