package Profd;

# profd, the flight recorder for GPU hosts, from Perl. It needs only Perl's own modules.
# docs/perl.md is the manual.

use v5.14;
use warnings;

use Carp        ();
use Errno       qw(EAGAIN EINTR);
use IO::Handle  ();
use IO::Select  ();
use JSON::PP    ();
use Scalar::Util ();
use Socket      qw(AF_UNIX SOCK_STREAM MSG_NOSIGNAL pack_sockaddr_un);
use Time::HiRes qw(clock_gettime CLOCK_MONOTONIC);

our $VERSION = '0.1.0';

use constant { MOST_UNSENT => 4 << 20, RETRY_SECONDS => 1, EXIT_SECONDS => 1, REPLY_SECONDS => 120 };
use constant { LONGEST_TEXT => 4096, ROOM_FOR_ARGS => 12_000, DEEPEST => 8 };

my $COLOR = qr/\A(?:[0-9]{1,10}|red1?|green1?|blue1?|yellow|orange|magenta|violet|cyan)\z/;
our $_room;    # about how many more bytes this event's args may take

my $json = JSON::PP->new->utf8->max_depth(20);
my $disabled = ($ENV{PROFD_DISABLE} // '') !~ /^(|0|false|no|off)$/i;

# What belongs to one connection. A range is ended only on the link that it began on.
my $link;
my ($last_id, @pushed) = (0);

sub CLONE { undef $link }    # a new thread gets a link of its own

sub _now { clock_gettime(CLOCK_MONOTONIC) }

sub _link {
    return $link if $link && $link->{pid} == $$;
    # A brief program may be gone before the daemon can look these up.
    my %process = (type => 'process', name => _text($0 =~ s{.*/}{}r), job => _text($ENV{PROFD_JOB} // ''));
    return $link = { pid => $$, unsent => $json->encode(\%process) . "\n", lost => 0, retry_at => 0 };
}

sub _socket_paths {
    return $ENV{PROFD_SOCKET} if $ENV{PROFD_SOCKET};
    my $folder = $ENV{XDG_RUNTIME_DIR} ? "$ENV{XDG_RUNTIME_DIR}/profd" : "/tmp/profd-$>";
    my $is_own = lstat($folder) && -d _ && -o _;
    return ($is_own ? "$folder/profd.sock" : ()), '/run/profd/profd.sock';
}

sub _connect {
    for my $path (map { /\A(.{1,107})\z/s } _socket_paths()) {
        socket(my $socket, AF_UNIX, SOCK_STREAM, 0) or return;
        $socket->blocking(0);
        return $socket if connect($socket, pack_sockaddr_un($path));
    }
    return;
}

# Sends what the socket will take at once.
sub _flush {
    my ($own) = @_;
    return if $own->{is_sending};    # a signal handler is recording
    local $own->{is_sending} = 1;
    if (!$own->{socket}) {
        return if _now() < $own->{retry_at};
        $own->{retry_at} = _now() + RETRY_SECONDS;
        $own->{socket}   = _connect() or return;
    }
    # One expression, within which Perl runs no signal handler.
    no warnings 'uninitialized';
    my $sent;
    substr($own->{unsent}, 0, 0 + ($sent = send($own->{socket}, $own->{unsent}, MSG_NOSIGNAL)), '');
    if (!defined $sent && $! != EAGAIN && $! != EINTR) {
        undef $link;
        _link()->{lost} = $own->{lost} + ($own->{unsent} =~ tr/\n//);
    }
    return;
}

sub _report_losses {
    my ($own) = @_;
    $own->{unsent} .= qq({"type":"lost","count":$own->{lost}}\n) if $own->{lost};
    $own->{lost} = 0;
    return;
}

sub _drain {
    my ($seconds) = @_;
    return if !$link || $link->{pid} != $$;
    my ($own, $deadline) = ($link, _now() + $seconds);
    _report_losses($own);
    $own->{retry_at} = 0;
    while (length $own->{unsent}) {
        _flush($own);
        return if $own != $link || !$own->{socket} || _now() > $deadline;
        IO::Select->new($own->{socket})->can_write($deadline - _now()) if length $own->{unsent};
    }
    return;
}

END { local ($?, $!); _drain(EXIT_SECONDS) }

# Bytes that are UTF-8 are taken as such, and any others as Latin-1.
sub _text {
    my ($value) = @_;
    my $text = ref $value ? '<' . ref($value) . '>' : "$value";
    utf8::decode($text) if !utf8::is_utf8($text);
    $text = substr($text, 0, LONGEST_TEXT) . "\x{2026}" if length $text > LONGEST_TEXT;
    return $text =~ s/[^\x{0}-\x{D7FF}\x{E000}-\x{10FFFF}]/\x{FFFD}/gr;
}

# In bounded time and space, and without running the program's overloading.
sub _plain {
    my ($value, $depth) = @_;
    return "\x{2026}" if ($_room -= 8) < 0;
    return $value     if !defined $value || JSON::PP::is_bool($value);
    if (ref $value eq 'ARRAY' && $depth < DEEPEST) {
        my @items;
        for my $item (@$value) { push @items, _plain($item, $depth + 1); last if $_room < 0 }
        return \@items;
    }
    if (ref $value eq 'HASH' && $depth < DEEPEST) {
        my %items;
        for my $key (sort keys %$value) {
            $items{ _sized($key) } = _plain($value->{$key}, $depth + 1);
            last if $_room < 0;
        }
        return \%items;
    }
    return !ref $value && length $value < 32 && $json->encode([$value]) =~ /^\[-?\d/ ? $value : _sized($value);
}

sub _sized {
    my $text = _text(@_);
    $_room -= length $json->encode([$text]);
    return $_room < 0 ? "\x{2026}" : $text;
}

sub _args { local $_room = ROOM_FOR_ARGS; return _plain($_[0], 0) }

# Returns the link that took it, if any. The end of a range is never dropped.
sub _record {
    my ($type, %fields) = @_;
    return if $disabled;
    local ($!, $_);
    my $own = _link();
    _flush($own) if length $own->{unsent} > MOST_UNSENT;
    $own = _link();
    if (length $own->{unsent} > MOST_UNSENT && $type ne 'range_stop') {
        $own->{lost}++;
        return;
    }
    _report_losses($own);
    $own->{unsent} .= $json->encode({ %fields, type => $type, ts => int(_now() * 1e9) }) . "\n";
    _flush($own);
    return $own;
}

sub _named {
    my ($name, @options) = @_;
    my %given  = (map({ $_ // '' } @options), @options % 2 ? '' : ());
    my %fields = (name => _text($name // ''));
    my $is_given = sub { ref $given{ $_[0] } || length $given{ $_[0] } };
    $fields{$_} = _text($given{$_}) for grep { $is_given->($_) } qw(domain category scope);
    for my $flow (grep { $is_given->($_) } qw(flow_out flow_in)) {
        my @keys = ref $given{$flow} eq 'ARRAY' ? @{ $given{$flow} } : $given{$flow};
        $fields{$flow} = [ map { substr(_text($_ // ''), 0, 256) } splice(@keys, 0, 16) ];
    }
    $fields{args} = _args(ref $given{args} eq 'HASH' ? $given{args} : { value => $given{args} })
        if $is_given->('args');
    if ($is_given->('color')) {
        my $color = _text($given{color});
        $color = hex $1 if $color =~ /\A(?:#|0x)([[:xdigit:]]{6})\z/;
        $color =~ $COLOR ? ($fields{color} = $color =~ /\A\d/ ? $color & 0xFFFFFF : $color) : _count_mistake();
    }
    return %fields;
}

# The daemon counts a stop that had no start.
sub _count_mistake { _record('range_stop', id => 0); return }

sub range {
    my $id = ++$last_id;
    return bless { id => $id, link => scalar _record('range_start', _named(@_), id => $id) },
        'Profd::Range';
}

sub op { my $name = shift; return range($name, @_, category => 'operator') }

sub push_range { push @pushed, range(@_); return }
sub pop_range  { pop @pushed or _count_mistake(); return }
sub mark       { _record('mark', _named(@_)); return }
sub step       { _record('step');         return }

sub counter {
    my ($name, $value, @options) = @_;
    my $is_number = !ref $value && Scalar::Util::looks_like_number($value);
    _record('counter', _named($name, @options), value => _args($is_number ? $value + 0 : $value));
    return;
}

sub _ask {
    my ($type, %fields) = @_;
    local ($!, $_);
    _drain(REPLY_SECONDS);
    my $socket = _connect()
        or Carp::croak("no profd daemon at ${\ join ' or ', _socket_paths()}: $!; start one with `profd`");
    send($socket, $json->encode({ %fields, type => $type }) . "\n", MSG_NOSIGNAL);
    my ($line, $deadline) = ('', _now() + REPLY_SECONDS);
    while ($line !~ /\n\z/) {
        Carp::croak('the profd daemon did not answer; it may be stopped') if _now() > $deadline;
        IO::Select->new($socket)->can_read($deadline - _now()) or next;
        sysread($socket, $line, 1 << 16, length $line)
            or Carp::croak('the profd daemon closed the connection; see its log');
    }
    my $reply = $json->decode($line);
    Carp::croak($reply->{message}) if delete $reply->{type} ne 'ok';
    return $reply;
}

sub start  { _ask('start'); return }
sub _paths { my @paths = @{ _ask(@_)->{paths} }; return wantarray ? @paths : $paths[-1] }
sub stop   { return _paths('stop') }
sub dump   { return _paths('dump') }
sub status { return _ask('status') }

sub set_config {
    Carp::croak('set_config takes pairs, as in set_config(dump_period => "5s")') if @_ % 2;
    my %settings = @_;
    for my $value (values %settings) {    # Perl's own false is both empty and 0
        no warnings 'numeric';
        $value = 0 if defined $value && $value eq '' && length($value & '');
    }
    return _ask('config', settings => _args(\%settings))->{settings};
}

package Profd::Range;

sub set {
    my ($self, @pairs) = @_;
    $self->{args} = { %{ $self->{args} // {} }, %{ Profd::_args({ @pairs, @pairs % 2 ? undef : () }) } };
    return $self;
}

sub end {
    my ($self) = @_;
    my $began_on = delete $self->{link};
    return if !$began_on || !$link || $began_on != $link || $link->{pid} != $$;
    Profd::_record('range_stop', id => $self->{id}, $self->{args} ? (args => Profd::_args($self->{args})) : ());
    return;
}

# When the program ends, the rest of this module may be gone. The range then stays unfinished.
sub DESTROY { local $@; $_[0]->end if ${^GLOBAL_PHASE} ne 'DESTRUCT'; return }

1;
