//! Fills the cache ahead of time, and prints where each thing is.
//!
//!     cargo run --release --example prepare -- kernel emulator minimal base

use slipway_images::{BuiltIn, Images, Progress, Settings, default_cache};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let images = Images::new(default_cache()?, Settings::default());
    for name in std::env::args().skip(1) {
        let progress = Progress::new(|step| eprintln!("{step}"));
        match (name.as_str(), BuiltIn::named(&name)) {
            (_, Some(image)) => println!("{:#?}", images.built_in(image, progress).await?),
            ("kernel", _) => println!("{:#?}", images.kernel(progress).await?),
            ("emulator", _) => println!("{:#?}", images.emulator(progress).await?),
            _ => return Err(format!("{name} is not kernel, emulator or a built-in image").into()),
        }
    }
    Ok(())
}
