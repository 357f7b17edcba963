//! Random identifiers, in the shapes that Boat's clients check.

const SANDBOX_PREFIX: &str = "bx_";
const SANDBOX_ALPHABET: &[u8] = b"23456789abcdefghjkmnpqrstuvwxyz";
const SANDBOX_LENGTH: usize = 8;

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// `prefix`, then `N` random bytes in hex.
pub fn hex<const N: usize>(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(random::<N>()))
}

/// A hash in hex, to stand for a secret or for any long text.
pub fn digest(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex().to_string()
}

pub(crate) fn sandbox() -> String {
    let letters =
        random::<SANDBOX_LENGTH>().map(|byte| SANDBOX_ALPHABET[usize::from(byte) % SANDBOX_ALPHABET.len()]);
    SANDBOX_PREFIX.chars().chain(letters.map(char::from)).collect()
}

pub fn is_sandbox(text: &str) -> bool {
    text.strip_prefix(SANDBOX_PREFIX).is_some_and(|rest| {
        rest.len() == SANDBOX_LENGTH && rest.bytes().all(|byte| SANDBOX_ALPHABET.contains(&byte))
    })
}
