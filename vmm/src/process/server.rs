//! A machine's main thread: it answers the client and serves the devices, and otherwise sleeps.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::net::SocketFlags;
use slipway_ipc::{NO_DESCRIPTORS, Receiver, Sender};

use super::descriptors;
use crate::console::Console;
use crate::error::{During, Error, Result};
use crate::events::{Events, Source};
use crate::jail::{self, Cell, Layers};
use crate::machine::{Host, Surroundings, Vm};
use crate::protocol::{Event, Reply, Request, VERSION};
use crate::virtio::Devices;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Run {
    Paused,
    /// To run once the requests at hand are done, so that the guest finds them all done.
    Resuming,
    Running,
    Ended,
}

pub(super) struct Server<'a> {
    host: &'a Host,
    jail: Layers,
    events: Events,
    listener: OwnedFd,
    client: Option<(Sender, Receiver)>,
    unsent: Vec<Event>,
    console: Console,
    page_map: File,
    devices: Devices,
    vm: Option<Vm>,
    run: Run,
    /// A machine with a disk is somebody's, and waits for the next client. Any other just ends.
    has_owner: bool,
}

impl<'a> Server<'a> {
    /// Serves one machine in a newly forked process.
    pub(super) fn run(host: &'a Host, cell: Cell, [connection, listener, console]: [OwnedFd; 3]) {
        let (mut sender, mut receiver) = slipway_ipc::split(connection);
        match Self::new(host, cell, listener, Console::new(console.into()), &receiver) {
            Ok(mut server) => {
                server.client = Some((sender, receiver));
                if let Err(error) = server.serve() {
                    last_words(&server.console, &error);
                }
            }
            Err(error) => {
                while let Ok((request, _)) = receiver.recv() {
                    if !matches!(request, Request::Connect { .. }) {
                        let _ = sender.send(&Event::Done(Err(error.clone())), NO_DESCRIPTORS);
                    }
                }
            }
        }
    }

    fn new(
        host: &'a Host,
        cell: Cell,
        listener: OwnedFd,
        console: Console,
        client: &Receiver,
    ) -> Result<Self> {
        let step = "starting a machine's process";
        rustix::stdio::dup2_stderr(io::stdout()).during(step)?;
        let log = console.clone();
        std::panic::set_hook(Box::new(move |panic| {
            last_words(&log, panic);
            std::process::exit(101);
        }));
        let events = Events::new().during(step)?;
        // A process that only looks at the jail is given a socket with no name, and takes no other client.
        if rustix::net::listen(&listener, 4).is_ok() {
            events.watch(&listener, Source::Listener).during(step)?;
        }
        events.watch(client, Source::Client).during(step)?;
        let page_map = cell.page_map()?;
        let devices = Devices::new(&events)?;
        let jail = cell.close()?;
        let (client, unsent, vm, run, has_owner) = (None, Vec::new(), None, Run::Paused, false);
        Ok(Self {
            host,
            jail,
            events,
            listener,
            client,
            unsent,
            console,
            page_map,
            devices,
            vm,
            run,
            has_owner,
        })
    }

    fn serve(&mut self) -> Result<()> {
        while self.client.is_some() || self.has_owner {
            for (source, readiness) in self.events.next().during("waiting for events")? {
                match source {
                    Source::Listener => self.accept(),
                    Source::Client => self.take_requests(),
                    Source::Ended => self.end(),
                    Source::Device(slot) => self.devices.wake(slot),
                    Source::Stream(port) => self.devices.stream_changed(port, readiness),
                }
            }
            let resuming = self.run == Run::Resuming;
            if resuming {
                self.run = Run::Running;
                self.devices.wake_all();
            }
            self.serve_devices();
            if let Some(vm) = self.vm.as_mut().filter(|_| resuming)
                && let Err(error) = vm.resume()
            {
                vm.fail(&error);
            }
            self.send();
        }
        Ok(())
    }

    fn serve_devices(&mut self) {
        let running = self.vm.as_ref().filter(|_| self.run == Run::Running);
        self.devices.serve(running.map(|vm| &*vm.functions));
    }

    /// A new client replaces the last. Only the socket file's owner can connect.
    fn accept(&mut self) {
        let Ok(connection) = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC) else { return };
        // What the last client sent before it went still counts.
        self.take_requests();
        let (mut sender, receiver) = slipway_ipc::split(connection);
        if sender.send(&VERSION, NO_DESCRIPTORS).is_ok()
            && self.events.watch(&receiver, Source::Client).is_ok()
        {
            self.drop_client();
            self.client = Some((sender, receiver));
            let exit = self.vm.as_ref().filter(|_| self.run == Run::Ended).and_then(Vm::exit);
            self.unsent.extend(exit.cloned().map(Event::Exited));
        }
    }

    fn drop_client(&mut self) {
        if let Some((_, receiver)) = self.client.take() {
            self.events.forget(&receiver);
        }
        self.unsent.clear();
    }

    fn send(&mut self) {
        let Some((sender, _)) = &mut self.client else { return self.unsent.clear() };
        if self.unsent.drain(..).any(|event| sender.send(&event, NO_DESCRIPTORS).is_err()) {
            self.drop_client();
        }
    }

    fn take_requests(&mut self) {
        while let Some((_, receiver)) = &mut self.client {
            match receiver.try_recv() {
                Ok(Some((request, passed))) => {
                    let answered = !matches!(request, Request::Connect { .. });
                    let outcome = self.handle(request, passed);
                    self.unsent.extend(answered.then_some(Event::Done(outcome)));
                }
                Ok(None) => return,
                Err(_) => self.drop_client(),
            }
        }
    }

    fn handle(&mut self, request: Request, passed: Vec<OwnedFd>) -> Result<Reply> {
        if self.vm.is_none() {
            return self.start(request, passed);
        }
        if matches!(request, Request::Pause | Request::Save(_)) {
            self.pause();
        }
        if matches!(request, Request::Save(_)) {
            // It takes a while, and the client may have use for the answers before it.
            self.send();
        }
        let vm = self.vm.as_ref().ok_or(Error::NotStarted)?;
        match request {
            Request::Boot(_) | Request::Restore | Request::RestoreOver(_) | Request::Jail => {
                return Err(Error::AlreadyStarted);
            }
            Request::AttachDisk => {
                let overlay = descriptors(passed).and_then(|[link]| self.devices.attach_disk(link))?;
                jail::limit_files(vm.shape, overlay)?;
                self.has_owner = true;
            }
            Request::DetachDisk => {
                self.has_owner = false;
                self.devices.detach_disk();
                self.serve_devices();
            }
            Request::AttachNet => descriptors(passed).and_then(|[link]| self.devices.attach_net(link))?,
            Request::Pause => {}
            Request::Resume | Request::Connect { .. } | Request::Prefault(_) if self.run == Run::Ended => {
                return Err(Error::Ended);
            }
            Request::Resume if self.run == Run::Paused => self.run = Run::Resuming,
            Request::Resume => {}
            Request::Connect { port } => {
                descriptors(passed).map(|[stream]| self.devices.connect(port, stream))?
            }
            Request::Save(pages) => {
                let changed =
                    vm.save(self.host, &self.devices, &self.page_map, descriptors(passed)?, pages)?;
                return Ok(Reply::Changed(changed));
            }
            Request::RecordWorkingSet => vm.record_working_set(),
            Request::WorkingSet => return vm.working_set(&self.page_map).map(Reply::WorkingSet),
            Request::Prefault(pages) => {
                if self.run == Run::Running {
                    vm.pause();
                    self.run = Run::Resuming;
                }
                vm.prefault(&pages);
            }
        }
        Ok(Reply::Nothing)
    }

    /// After a failure there is still no machine, and the client may try another way.
    fn start(&mut self, request: Request, passed: Vec<OwnedFd>) -> Result<Reply> {
        let around = Surroundings { host: self.host, events: &self.events, console: self.console.clone() };
        let vm = match request {
            Request::Boot(shape) => Vm::boot(around, descriptors(passed)?, shape)?,
            Request::Restore => Vm::restore(around, descriptors(passed)?, None, &mut self.devices)?,
            Request::RestoreOver(changed) => {
                let [state, base, memory] = descriptors(passed)?;
                Vm::restore(around, [state, base], Some((memory, changed)), &mut self.devices)?
            }
            Request::Jail => return Ok(Reply::Jail(self.jail.report())),
            _ => return Err(Error::NotStarted),
        };
        jail::limit_memory(vm.shape)?;
        self.vm = Some(vm);
        self.run = Run::Resuming;
        Ok(Reply::Nothing)
    }

    fn pause(&mut self) {
        if let Some(vm) = &self.vm
            && matches!(self.run, Run::Running | Run::Resuming)
        {
            vm.pause();
            self.run = Run::Paused;
        }
    }

    fn end(&mut self) {
        let Some(vm) = self.vm.as_ref().filter(|_| self.run != Run::Ended) else { return };
        vm.pause();
        self.unsent.extend(vm.exit().cloned().map(Event::Exited));
        // The guest's last packets may still be in the queue.
        self.devices.wake_all();
        self.serve_devices();
        self.devices.hang_up();
        self.run = Run::Ended;
    }
}

/// The console's log is the only place that this process can write to.
fn last_words(console: &Console, words: &dyn std::fmt::Display) {
    let _ = writeln!(console.clone(), "slipway vmm: {words}");
}
