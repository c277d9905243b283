#!/usr/bin/env ruby
# frozen_string_literal: true

# A whole orchestrator on the stage protocol alone. It starts workers as it needs them, and gives
# each call to the next device when a worker declines or dies.
#
#   apt install ruby ruby-ffi-rzmq ruby-google-protobuf protobuf-compiler
#   protoc --ruby_out=/tmp proto/stage.proto
#   PATH=build/bin:$PATH ruby -I/tmp client/examples/orchestrator.rb --seed 7 "a red circle" circle.ppm

require 'ffi-rzmq'
require 'optparse'
require 'proto/stage_pb'
require 'securerandom'
require 'tmpdir'

class WorkerLost < StandardError; end

# One worker process and the connection to it.
class Worker
  SILENCE_S = 120

  def initialize(context, command, endpoint)
    @pid = Process.spawn(*command, '--bind', endpoint)
    @socket = context.socket(ZMQ::DEALER)
    @socket.setsockopt(ZMQ::LINGER, 0)
    @socket.setsockopt(ZMQ::RCVTIMEO, 100)
    @socket.connect(endpoint) # requests wait in ZeroMQ until the worker has bound
    @attempt = 0
  end

  # Sends a request and returns the reply that ends it.
  def ask(**body)
    raise WorkerLost, 'was lost earlier' unless @pid

    request = Bulkhead::StageRequest.new(version: 1, job: 1, attempt: @attempt += 1, **body)
    @socket.send_string(Bulkhead::StageRequest.encode(request))
    loop do
      reply = receive
      return reply if reply.attempt == @attempt && reply.body != :progress
    end
  end

  def stop
    if @pid
      Process.kill('KILL', @pid)
      Process.wait(@pid)
      @pid = nil
    end
    @socket.close
  end

  private

  def receive
    frame = String.new
    (SILENCE_S * 10).times do
      return Bulkhead::StageReply.decode(frame) if @socket.recv_string(frame) >= 0
      next unless Process.wait(@pid, Process::WNOHANG)

      @pid = nil
      exit 2 if Process.last_status.exitstatus == 2 # bad flags or files, and it has said which
      raise WorkerLost, "died (#{Process.last_status})"
    end
    stop
    raise WorkerLost, 'hung'
  end
end

# Routes calls, and owns every process and segment.
class Orchestrator
  def initialize(folder, program, model, devices)
    context = ZMQ::Context.new
    @devices = devices
    @segments = []
    @workers = Hash.new do |workers, (stage, device)|
      command = [program, '--stage', stage, '--model', model, '--device', device]
      workers[[stage, device]] = Worker.new(context, command, "ipc://#{folder}/#{workers.size}")
    end
  end

  # Returns the tensor of pixels, which lasts until `close`.
  def render(prompt, sampling)
    model = route('dit') { { describe: {} } }.description
    guided = sampling.fetch(:guidance, model.defaults.guidance) > model.guidance_off
    embedding, negative = call('text', encode_text: { prompt: prompt.b, guided: guided })
    latent, = call('dit', denoise: { sampling: sampling, prompt: embedding, negative: negative })
    call('vae', decode: { latent: latent }).first
  end

  # Workers go first, so that none creates a segment after the sweep.
  def close
    @workers.each_value(&:stop)
    FileUtils.rm_f(@segments.map { |name| "/dev/shm#{name}" })
  end

  private

  def call(stage, **work)
    done = route(stage) { { call: { output_segment: fresh_segment, **work } } }.done
    done.warnings.each { |warning| warn warning }
    done.outputs.to_a
  end

  # Tries the devices in turn. The block makes a new request for each.
  def route(stage)
    @devices.each do |device|
      reply = @workers[[stage, device]].ask(**yield)
      abort reply.invalid.message if reply.body == :invalid
      return reply unless reply.body == :declined

      warn "#{stage} on #{device} declined (#{reply.declined.reason}): #{reply.declined.message}"
    rescue WorkerLost => e
      warn "#{stage} on #{device} #{e.message}"
    end
    abort "no device could run the #{stage} stage"
  end

  def fresh_segment
    @segments.push("/ruby-#{Process.pid}-#{SecureRandom.hex(8)}").last
  end
end

def write_ppm(path, tensor)
  height, width, channels = tensor.shape.to_a
  pixels = File.binread("/dev/shm#{tensor.segment}", height * width * channels, tensor.offset)
  pixels = pixels.gsub(/(...)./mn, '\1') if channels == 4 # PPM has no alpha
  File.binwrite(path, "P6\n#{width} #{height}\n255\n".b + pixels)
end

options = { worker: 'bulkhead-worker', model: 'demo', devices: %w[cuda:0 cpu] }
parser = OptionParser.new('usage: orchestrator.rb [options] PROMPT OUTPUT.ppm')
parser.on('--worker PROGRAM').on('--model MODEL').on('--devices FIRST,NEXT', Array)
%w[width height steps seed].each { |name| parser.on("--#{name} N", OptionParser::DecimalInteger) }
parser.on('--guidance SCALE', Float)
begin
  prompt, output, extra = parser.parse(ARGV, into: options)
rescue OptionParser::ParseError => e
  abort e.message
end
abort parser.help if output.nil? || extra

Dir.mktmpdir do |folder|
  orchestrator = Orchestrator.new(folder, *options.values_at(:worker, :model, :devices))
  sampling = options.slice(:width, :height, :steps, :seed, :guidance)
  write_ppm(output, orchestrator.render(prompt, sampling))
ensure
  orchestrator&.close
end
