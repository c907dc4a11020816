# packaging/build-rpm defines the inhw_ macros. The scriptlets use no distribution's macros, so any rpmbuild serves.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
%global hook /etc/libvirt/hooks/qemu.d/inhw
%global units inhw.service inhw-apply.service inhw-early.service

Name: inhw
Version: %{inhw_version}
Release: 1
Summary: Host agent for Open vSwitch hardware offload
License: Apache-2.0
AutoReqProv: no
Requires: python3 >= %{inhw_oldest}, python3 < %{inhw_too_new}, glibc >= %{inhw_glibc}, iproute
Requires(post): python3, systemd
Requires(preun): findutils, systemd
Suggests: python3-libvirt

%description
inhw brings a hypervisor's switchdev NICs and Open vSwitch to tc flower
offload, keeps them there, and says which traffic runs on the CPU and why.

Its Python libraries are in a private directory, /usr/lib/inhw.

%install
mkdir -p %{buildroot}
cp -a %{inhw_tree}/. %{buildroot}

%post
%{inhw_compile}
if [ -e /etc/selinux/config ] && command -v semodule > /dev/null; then
    # libvirt starts no VM at all while it has a hook that SELinux forbids it to run.
    if ! { semodule -X 200 -i %{inhw_policy} && restorecon %{hook}; }; then
        chmod a-x %{hook}
        echo "inhw: its SELinux module did not load, so its libvirt hook is turned off. Do not use 'inhw vm'." >&2
    fi
fi
# On an upgrade the operator's choice holds.
if [ "$1" = 1 ]; then
    systemctl --no-reload --quiet enable inhw.service || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    udevadm control --reload || :
    # Only the daemon: the two apply units wait for the next boot.
    if [ "$1" = 1 ]; then
        systemctl start inhw.service || :
        if systemctl --quiet is-active libvirtd.service virtqemud.service; then
            echo "inhw: libvirt finds its first hook only when it is reloaded. Reload it before using 'inhw vm'."
        fi
    fi
fi

%preun
if [ "$1" = 0 ]; then
    systemctl --no-reload --quiet disable inhw.service || :
    # Once the service has stopped, none of the units does anything to the host when it stops.
    if [ -d /run/systemd/system ]; then
        systemctl stop %{units} || :
        systemctl stop inhw-guests.service || :
    fi
    find /usr/lib/inhw -name __pycache__ -type d -prune -exec rm -rf {} +
fi

%postun
if [ "$1" = 0 ] && [ -e /etc/selinux/config ] && command -v semodule > /dev/null; then
    semodule -X 200 -r inhw || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    udevadm control --reload || :
    # After an upgrade, now that the old release's modules have gone.
    [ "$1" = 0 ] || systemctl try-restart inhw.service || :
fi

%files
%defattr(-, root, root)
%dir /etc/inhw
# Not %%config: libvirt would also run the copy that rpm keeps of an edited hook.
%{hook}
/usr/bin/inhw
/usr/bin/inhw-hook
/usr/lib/inhw
/usr/lib/systemd/system/*
/usr/lib/udev/inhw-representor-name
/usr/lib/udev/rules.d/*
/usr/share/bash-completion/completions/inhw
/usr/share/fish/vendor_completions.d/inhw.fish
/usr/share/zsh/site-functions/_inhw
/usr/share/inhw
%{inhw_policy}
%doc /usr/share/man/man8/inhw.8.gz
%dir /usr/share/doc/inhw
%doc /usr/share/doc/inhw/README.md
%doc /usr/share/doc/inhw/docs
%license /usr/share/doc/inhw/copyright
