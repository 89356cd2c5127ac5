#!/usr/bin/env perl
# Usage: lease.pl GIB COMMAND...
# A lease from another language: the messages of proto/leased/v1/leased.proto, as JSON lines.
use strict;
use warnings;
use IO::Socket::UNIX;
use JSON::PP;

my ($gib, @command) = @ARGV;
my $daemon = IO::Socket::UNIX->new(Peer => $ENV{LEASED_SOCKET} // "/run/leased/leased.sock")
    or die "no daemon answers: $!\n";

# Sends one Call, and returns the Reply of the wanted kind. Other kinds, such as "waiting", pass.
sub call {
    my ($call, $wanted) = @_;
    print $daemon encode_json($call), "\n";
    while (my $line = <$daemon>) {
        my $reply = decode_json($line);
        return $reply->{$wanted} if $reply->{$wanted};
        my $failure = $reply->{error} // $reply->{refusal};
        die "$failure->{message}\n" if $failure;
    }
    die "the daemon has gone\n";
}

call({hello => {project => "example", protocol => 1}}, "welcome");
my $demand = {memory_bytes => int($gib * 2**30)};
my $grant = call({acquire => {name => $command[0], demand => $demand}}, "grant");
$ENV{CUDA_VISIBLE_DEVICES} = join ",", @{$grant->{cards}};
my $failed = system @command;
call({release => {lease => $grant->{lease}, outcome => $failed ? "failed" : "passed"}}, "usage");
exit($failed ? 1 : 0);
