use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;

use slipway_ipc::{Error, NO_DESCRIPTORS, asynchronous, pair, split};

#[tokio::test]
async fn descriptors_stay_with_their_message_however_large() {
    let (near, far) = pair().unwrap();
    let (mut read, write) = std::io::pipe().unwrap();
    let sending = std::thread::spawn(move || {
        let (mut sender, _) = split(near);
        sender.send(&"first", NO_DESCRIPTORS).unwrap();
        sender.send(&vec![7u8; 3 << 20], &[write.as_fd()]).unwrap();
    });
    let (_, mut receiver) = asynchronous(far).unwrap();

    let (first, descriptors) = receiver.recv::<String>().await.unwrap();
    assert_eq!((first.as_str(), descriptors.len()), ("first", 0));
    let (second, mut descriptors) = receiver.recv::<Vec<u8>>().await.unwrap();
    assert!(second == vec![7u8; 3 << 20]);
    File::from(descriptors.remove(0)).write_all(b"x").unwrap();
    sending.join().unwrap();
    let mut text = String::new();
    read.read_to_string(&mut text).unwrap();
    assert_eq!(text, "x");
    assert!(matches!(receiver.recv::<String>().await, Err(Error::Closed)));
}

#[test]
fn a_partial_frame_waits_and_an_oversized_one_is_refused() {
    let (near, far) = pair().unwrap();
    let mut near = File::from(near);
    let (_, mut receiver) = split(far);

    near.write_all(&[1, 0, 0, 0, 0]).unwrap();
    assert!(receiver.try_recv::<u8>().unwrap().is_none());
    near.write_all(&[0, 0, 0, 42]).unwrap();
    assert_eq!(receiver.try_recv::<u8>().unwrap().unwrap().0, 42);

    near.write_all(&[255, 255, 255, 255, 0, 0, 0, 0]).unwrap();
    assert!(matches!(receiver.try_recv::<u8>(), Err(Error::TooLarge { .. })));
}
