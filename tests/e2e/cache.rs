//! Fills the cache of images. The tests' daemons cannot, since their name server knows no Debian mirror.

use std::sync::Once;

use slipway_images::{BuiltIn, Images, Progress, Settings, default_cache};

fn build(job: impl AsyncFnOnce(Images) + Send + 'static) -> std::thread::JoinHandle<()> {
    std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(job(Images::new(default_cache().unwrap(), Settings::default())));
    })
}

pub(crate) fn fill() {
    static FILLED: Once = Once::new();
    FILLED.call_once(|| {
        // It takes minutes, so tests begin meanwhile. A daemon that wants it waits for this build.
        build(async |images| drop(images.built_in(BuiltIn::Base, Progress::none()).await.unwrap()));
        let rest = build(async |images| {
            images.emulator(Progress::none()).await.unwrap();
            images.built_in(BuiltIn::Minimal, Progress::none()).await.unwrap();
        });
        rest.join().unwrap();
    });
}
