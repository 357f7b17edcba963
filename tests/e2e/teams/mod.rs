//! More than one person: accounts, keys, organizations, wallets and webhooks.

mod keys;
mod metering;
mod orgs;
mod routes;

use std::process::Output;

use serde_json::{Value, json};

use crate::harness::{Host, SIZE, text};

/// Somebody with a token.
struct User<'a> {
    host: &'a Host,
    url: String,
    token: String,
    http: reqwest::blocking::Client,
}

impl<'a> User<'a> {
    /// A new account, with a key that may do everything.
    fn new(host: &'a Host, login: &str) -> Self {
        host.ok(&["account", "create", login]);
        Self::with_token(host, host.ok(&["token", "create", "--account", login]))
    }

    fn with_token(host: &'a Host, token: String) -> Self {
        let url = host.json(&["connect"])["BOAT_API_BASE"].as_str().unwrap().into();
        let http =
            reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy().timeout(None).build().unwrap();
        Self { host, url, token, http }
    }

    /// The same person with another key, made by `token create` with these flags.
    fn key(&self, flags: &[&str]) -> Self {
        Self::with_token(self.host, self.ok(&[&["token", "create"], flags].concat()))
    }

    fn run(&self, args: &[&str]) -> Output {
        self.host.command(args).env("SLIPWAY_TOKEN", &self.token).output().unwrap()
    }

    #[track_caller]
    fn ok(&self, args: &[&str]) -> String {
        let output = self.run(args);
        assert!(output.status.success(), "slipway {args:?}: {}\n{}", text(&output.stderr), self.host.log());
        text(&output.stdout)
    }

    #[track_caller]
    fn fails(&self, args: &[&str]) -> String {
        let output = self.run(args);
        assert!(!output.status.success(), "slipway {args:?} worked: {}", text(&output.stdout));
        text(&output.stderr)
    }

    #[track_caller]
    fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[args, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    fn minimal(&self, more: &[&str]) -> String {
        self.ok(&[&["new", "--image", "minimal"], &SIZE[..], more].concat())
    }

    fn request(&self, method: &str, path: &str) -> reqwest::blocking::RequestBuilder {
        self.http.request(method.parse().unwrap(), format!("{}{path}", self.url)).bearer_auth(&self.token)
    }

    fn call(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let request = self.request(method, path);
        let response = if body.is_null() { request } else { request.json(&body) }.send().unwrap();
        (response.status().as_u16(), response.json().unwrap())
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let (status, reply) = self.call("GET", path, Value::Null);
        assert_eq!(status, 200, "{path}: {reply}");
        reply
    }

    #[track_caller]
    fn is_refused(&self, method: &str, path: &str, body: Value, status: u16, code: &str) {
        let (got, reply) = self.call(method, path, body);
        assert_eq!(json!([got, reply["code"]]), json!([status, code]), "{method} {path}: {reply}");
    }
}

/// One field of each item of a list.
fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}
