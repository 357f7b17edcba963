//! Importing an image that is made on the way, and so needs no room on the host.

use std::io::Write;

use serde_json::Value;

/// `connection` is the output of `slipway connect`. Each piece is an offset and up to 4 MiB, in rising order.
pub(crate) fn stream(
    connection: &Value,
    name: &str,
    size: u64,
    pieces: impl Iterator<Item = (u64, Vec<u8>)> + Send,
) {
    let url =
        format!("{}/disks/{name}/image?sizeBytes={size}", connection["BOAT_API_BASE"].as_str().unwrap());
    let client =
        reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy().timeout(None).build().unwrap();
    let request = client.put(url).bearer_auth(connection["BOAT_API_KEY"].as_str().unwrap());
    let (body, mut pipe) = std::io::pipe().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for (offset, bytes) in pieces.chain([(size, Vec::new())]) {
                let header = [&offset.to_be_bytes()[..], &(bytes.len() as u32).to_be_bytes()].concat();
                pipe.write_all(&header).and_then(|()| pipe.write_all(&bytes)).unwrap();
            }
        });
        request.body(reqwest::blocking::Body::new(body)).send().unwrap().error_for_status().unwrap();
    });
}
