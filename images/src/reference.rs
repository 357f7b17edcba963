//! The name of an image in a registry, read as Docker reads it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use reqwest::Url;

use crate::error::{Error, bad, shown};
use crate::oci::Digest;

const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_API: &str = "registry-1.docker.io";

/// `[HOST[:PORT]/]NAME[:TAG][@DIGEST]`. A registry on loopback is spoken to in plain HTTP and any other in
/// HTTPS, unless the reference starts with `http://` or `https://`.
#[derive(Clone, Debug)]
pub struct Reference {
    text: String,
    /// Ends in `/v2/NAME/`.
    pub(crate) repository: Url,
    pub(crate) name: String,
    pub(crate) tag: String,
    pub(crate) digest: Option<Digest>,
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = || {
            let text = shown(text.as_bytes());
            bad(format!("{text:?} is not an image reference: write [HOST[:PORT]/]NAME[:TAG][@DIGEST]"))
        };
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme @ ("http" | "https"), rest)) => (Some(scheme), rest),
            _ => (None, text),
        };
        let (rest, digest) = match rest.split_once('@') {
            Some((rest, digest)) => (rest, Some(Digest::try_from(digest.to_owned()).map_err(|_| invalid())?)),
            None => (rest, None),
        };
        let (host, rest) = match rest.split_once('/') {
            Some((host, rest)) if scheme.is_some() || host.contains(['.', ':']) || host == "localhost" => {
                (host, rest)
            }
            _ => (DOCKER_HUB, rest),
        };
        let (name, tag) = rest.split_once(':').unwrap_or((rest, "latest"));

        let word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        let plain_host =
            host.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-:[]".contains(letter));
        let plain_name = name.split('/').all(word) && !name.contains(char::is_uppercase);
        if text.len() > 600 || host.is_empty() || !plain_host || !plain_name || !word(tag) {
            return Err(invalid());
        }

        let (host, name) = match host {
            DOCKER_HUB if !name.contains('/') => (DOCKER_HUB_API, format!("library/{name}")),
            DOCKER_HUB => (DOCKER_HUB_API, name.to_owned()),
            _ => (host, name.to_owned()),
        };
        let url = |scheme| Url::parse(&format!("{scheme}://{host}/v2/{name}/")).map_err(|_| invalid());
        let repository = url(scheme.unwrap_or(if is_loopback(&url("https")?) { "http" } else { "https" }))?;
        Ok(Self { text: text.to_owned(), repository, name, tag: tag.to_owned(), digest })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// With no brackets around an IPv6 address.
pub(crate) fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    host(url) == "localhost" || host(url).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_read_as_docker_reads_them() {
        for (text, repository, tag) in [
            ("debian", "https://registry-1.docker.io/v2/library/debian/", "latest"),
            ("team/app:1.2", "https://registry-1.docker.io/v2/team/app/", "1.2"),
            ("example.test:5000/a/b/c:V_1", "https://example.test:5000/v2/a/b/c/", "V_1"),
            ("localhost/app", "http://localhost/v2/app/", "latest"),
            ("[::1]:5000/app", "http://[::1]:5000/v2/app/", "latest"),
            ("https://127.0.0.1:5000/app", "https://127.0.0.1:5000/v2/app/", "latest"),
            ("http://registry/app", "http://registry/v2/app/", "latest"),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!((reference.repository.as_str(), &*reference.tag), (repository, tag));
        }
        for text in
            ["", "App", "a/../b", "a:", "a:b/", "a?b", "a@sha256:1", "u:p@example.test/a", "ftp://a/b"]
        {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
