import com.sun.security.auth.UserPrincipal;
import java.security.Principal;
import java.util.Map;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.context.ApplicationContext;
import org.springframework.context.annotation.Import;
import org.springframework.context.event.EventListener;
import org.springframework.http.server.ServerHttpRequest;
import org.springframework.messaging.handler.annotation.DestinationVariable;
import org.springframework.messaging.handler.annotation.MessageMapping;
import org.springframework.messaging.handler.annotation.SendTo;
import org.springframework.messaging.simp.SimpMessagingTemplate;
import org.springframework.messaging.simp.annotation.SendToUser;
import org.springframework.messaging.simp.annotation.SubscribeMapping;
import org.springframework.messaging.simp.broker.BrokerAvailabilityEvent;
import org.springframework.messaging.simp.user.SimpUserRegistry;
import org.springframework.stereotype.Controller;
import org.springframework.web.socket.WebSocketHandler;
import org.springframework.web.socket.config.annotation.StompEndpointRegistry;
import org.springframework.web.socket.config.annotation.WebSocketMessageBrokerConfigurer;
import org.springframework.web.socket.server.support.DefaultHandshakeHandler;

/**
 * A chat application on loopback, whose Relay is the one in docs/migrating.rst. The arguments are its port, and
 * then Spring's own.
 */
@Controller
@EnableAutoConfiguration
@Import(Relay.class)
public class Main implements WebSocketMessageBrokerConfigurer {
    private final ApplicationContext context;

    Main(ApplicationContext context) {
        this.context = context;
    }

    public static void main(String[] arguments) {
        System.setProperty("server.address", "127.0.0.1");
        System.setProperty("server.port", arguments[0]);
        SpringApplication.run(Main.class, arguments);
    }

    /** At /as?NAME, a browser is the user NAME. */
    @Override
    public void registerStompEndpoints(StompEndpointRegistry registry) {
        registry.addEndpoint("/as").setHandshakeHandler(new DefaultHandshakeHandler() {
            @Override
            protected Principal determineUser(
                    ServerHttpRequest request, WebSocketHandler handler, Map<String, Object> attributes) {
                return new UserPrincipal(request.getURI().getQuery());
            }
        });
    }

    @MessageMapping("/say/{room}")
    @SendTo("/topic/{room}")
    Map<String, String> say(String text, Principal user) {
        return Map.of("from", user.getName(), "text", text);
    }

    @MessageMapping("/echo")
    @SendToUser(destinations = "/queue/replies", broadcast = false)
    String echo(String text) {
        return text;
    }

    @MessageMapping("/tell/{user}")
    void tell(@DestinationVariable String user, String text) {
        context.getBean(SimpMessagingTemplate.class).convertAndSendToUser(user, "/queue/replies", text);
    }

    @SubscribeMapping("/knows/{user}")
    String knows(@DestinationVariable String user) {
        return String.valueOf(context.getBean(SimpUserRegistry.class).getUser(user) != null);
    }

    @EventListener
    void note(BrokerAvailabilityEvent event) {
        System.out.println("broker available: " + event.isBrokerAvailable());
    }
}
